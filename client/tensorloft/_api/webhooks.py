"""`loft.webhooks`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Real

from tensorloft._core.errors import InvalidInput, NotFound, Unavailable
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.webhook_events import DEFAULT_EVENTS, DEFAULT_STALL_S
from tensorloft._transport.connection import Connection, done_if_retried, new_request_id
from tensorloft._transport.paging import items
from tensorloft.proto.v1 import webhooks_pb2 as pb
from tensorloft.proto.v1.webhooks_pb2_grpc import WebhookServiceStub


@dataclass(frozen=True, kw_only=True)
class Webhook:
    """A URL that the server posts events to."""

    id: int
    url: str
    """Only the URL's scheme, host and port, because the rest is often a credential."""
    description: str
    workspace: str | None
    """The workspace whose events are sent, or None for every workspace."""
    events: tuple[str, ...]
    stall_s: float
    created: datetime
    tried: datetime | None
    """When the server last tried to send a message to the URL."""
    error: str
    """Why the last delivery failed. Empty if it succeeded."""
    waiting_count: int
    """How many messages the receiver has not accepted yet."""
    dropped_count: int
    """How many messages were dropped after a day of retries."""
    secret: str | None = field(default=None, repr=False)
    """The key that the messages are signed with. Only `Webhooks.add` returns it."""


class Webhooks:
    """Manages the server's webhooks, for server admins. Get it as `loft.webhooks`."""

    def __init__(self, connection: Connection) -> None:
        self._stub = connection.stub(WebhookServiceStub)

    def add(
        self,
        url: str,
        *,
        events: str | Iterable[str] | None = None,
        finished: bool = False,
        all_workspaces: bool = False,
        stall_s: float = DEFAULT_STALL_S,
        description: str = "",
    ) -> Webhook:
        """Have this workspace's events posted to `url`, and return the webhook with its secret.

        Args:
            events: The names of the events to send, such as "trial.failed". The default is all but
                "trial.finished".
            finished: Send "trial.finished" too.
            all_workspaces: Send the events of every workspace, including workspaces that are
                created later.
            stall_s: A running trial counts as stalled after it has logged and saved nothing for
                this long.
            description: A name for the webhook in listings, which show only the URL's host.

        Raises:
            AlreadyExists: This workspace has a webhook with that URL.
        """
        events = DEFAULT_EVENTS if events is None else events
        names = [events] if isinstance(events, str) else list(events)
        names += ["trial.finished"] if finished else []
        if not names:
            raise InvalidInput(
                "`events` is empty; name at least one event, or omit it for the default events"
            )
        if not (isinstance(stall_s, Real) and float(stall_s) > 0):
            raise InvalidInput(f"stall_s is {stall_s!r}; pass a number of seconds above 0")
        for text in url, description, *names:
            utf8(text, "a webhook's URL, description or event")
        request = pb.CreateWebhookRequest(
            url=url,
            all_workspaces=all_workspaces,
            events=names,
            stall_s=float(stall_s),
            description=description,
            request_id=new_request_id(),
        )
        response = self._stub.CreateWebhook(request)
        return _decode(response.webhook, response.secret)

    def list(self) -> list[Webhook]:
        """Return the webhooks of every workspace, oldest first."""
        found = items(self._stub.ListWebhooks, pb.ListWebhooksRequest(), "webhooks")
        return [_decode(each) for each in found]

    def test(self, webhook: Webhook | int) -> None:
        """Send a test message now, and raise `Unavailable` if the receiver does not accept it."""
        request = pb.TestWebhookRequest(webhook_id=_id(webhook))
        if error := self._stub.TestWebhook(request).error:
            raise Unavailable(f"webhook {request.webhook_id} did not accept the message: {error}")

    def remove(self, webhook: Webhook | int) -> None:
        """Remove a webhook and its undelivered messages, or raise `NotFound` if there is none."""
        with done_if_retried(NotFound):
            self._stub.DeleteWebhook(pb.DeleteWebhookRequest(webhook_id=_id(webhook)))


def _id(webhook: Webhook | int) -> int:
    return webhook.id if isinstance(webhook, Webhook) else whole_number(webhook, "a webhook's id")


def _decode(message: pb.Webhook, secret: str | None = None) -> Webhook:
    return Webhook(
        id=message.id,
        url=message.url,
        description=message.description,
        workspace=message.workspace or None,
        events=tuple(message.events),
        stall_s=message.stall_s,
        created=message.create_time.ToDatetime(UTC),
        tried=message.try_time.ToDatetime(UTC) if message.HasField("try_time") else None,
        error=message.error,
        waiting_count=message.waiting_count,
        dropped_count=message.dropped_count,
        secret=secret,
    )
