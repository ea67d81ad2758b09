"""How a domain offers RPCs, and how its handlers learn who is calling."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Final

from google.protobuf.descriptor import ServiceDescriptor

from tensorloft_server.access.caller import Caller


@dataclass(frozen=True)
class RpcService:
    """A servicer with a method for each RPC of `descriptor`.

    The listener authenticates before it parses a request, and turns errors into statuses. A
    method may return or yield bytes that are already serialised, in place of a message.
    """

    descriptor: ServiceDescriptor
    servicer: object
    public: Collection[str] = ()
    """The methods that need no token."""
    unparsed: Collection[str] = ()
    """The methods that take their requests as bytes."""
    watches: Collection[str] = ()
    """The streams that can last for ever, and yield a `Wait` whenever they have nothing to send."""
    authenticate: Callable[[str | None], object] | None = None
    """For a service that is not for users: checks a bearer token, and gives `principal`."""


principal: Final[ContextVar[Any]] = ContextVar("principal")


def current_caller() -> Caller:
    caller: Caller = principal.get()
    return caller
