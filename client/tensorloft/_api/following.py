"""Filling a model in place, once or from each new version."""

from contextlib import AbstractContextManager
from typing import Any

from tensorloft._api.session import Session
from tensorloft._values.versions import Version


def load_into(session: Session, target: Any, ref: str | Version, path: Any, cast: bool) -> Version:
    raise NotImplementedError


class Follower:
    """Keeps a model at the newest version of a tree, from `Loft.follow`."""

    def __init__(
        self,
        session: Session,
        ref: str,
        into: Any,
        path: Any,
        cast: bool,
        lock: AbstractContextManager[Any] | None,
    ) -> None:
        raise NotImplementedError
