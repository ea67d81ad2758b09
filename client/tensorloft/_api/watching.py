"""Hearing of new versions."""

from collections.abc import Iterator

from tensorloft._api.session import Session
from tensorloft._values.versions import Version


def watch(session: Session, ref: str, after: int | Version | None) -> Iterator[Version]:
    raise NotImplementedError
