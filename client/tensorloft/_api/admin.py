"""Space, compaction, collection, checking and backup."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensorloft._api.session import Session
from tensorloft._core.progress import Progress
from tensorloft._core.refs import tree_name
from tensorloft.proto.v1 import admin_pb2 as pb

T = TypeVar("T", "Usage", "Collected", "Compacted", "Damage")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The space that one workspace's trees take."""

    workspace: str
    tree_count: int
    version_count: int
    logical_bytes: int
    """What the versions would take if none shared anything."""
    live_bytes: int
    """The distinct tensors that they need, as those are stored."""
    stored_bytes: int
    """The blobs, with what has not been collected yet."""
    plain_bytes: int = 0
    """The distinct tensors that they use, if none were compacted."""
    base_bytes: int = 0
    """The part of `live_bytes` that no version uses, and that patches rest on."""


@dataclass(frozen=True, kw_only=True)
class Collected:
    """What one collection of garbage did."""

    freed_bytes: int
    removed_blob_count: int
    rewritten_pack_count: int
    abandoned_upload_count: int
    paused: bool
    """A backup was being taken, so blobs were left for later."""


@dataclass(frozen=True, kw_only=True)
class Compacted:
    """What one compaction did."""

    compacted_piece_count: int
    before_bytes: int
    """What those pieces took."""
    after_bytes: int
    """What they take now."""
    expanded_piece_count: int
    """Pieces that were made plain again, because a newest or aliased version uses them."""
    damaged_piece_count: int
    """Pieces that were found damaged, and left as they are. `fsck` names their tensors."""
    paused: bool
    """A backup was being taken, so the old bytes go at a later collection."""


@dataclass(frozen=True, kw_only=True)
class Damage:
    """One finding of a check. The fields that do not apply are empty."""

    workspace: str
    ref: str
    tensor: str
    problem: str


def usage(session: Session) -> list[Usage]:
    rows = session.admin.GetUsage(pb.GetUsageRequest()).workspaces
    return [_decode(Usage, row) for row in rows]


def gc(session: Session) -> Collected:
    return _decode(
        Collected, session.admin.CollectGarbage(pb.CollectGarbageRequest(), timeout=None)
    )


def compact(session: Session, name: str | None, progress: Progress | None) -> Compacted:
    request = pb.CompactHistoryRequest(name="" if name is None else tree_name(name))

    def attempt() -> Compacted:
        response = pb.CompactHistoryResponse()
        for response in session.admin.CompactHistory(request):
            if progress:
                progress(response.done_bytes, response.total_bytes)
        return _decode(Compacted, response)

    return session.connection.retrying(attempt)


def fsck(session: Session, deep: bool = False, *, progress: Progress | None = None) -> list[Damage]:
    found = []
    for response in session.admin.CheckStore(pb.CheckStoreRequest(deep=deep)):
        found += [_decode(Damage, each) for each in response.damage]
        if progress:
            progress(response.checked_bytes, response.total_bytes)
    return found


def backup(
    session: Session, folder: str | os.PathLike[str], *, progress: Progress | None = None
) -> int:
    from tensorloft._api.backup import back_up

    return back_up(session.connection, Path(folder).expanduser(), progress)


def _decode(kind: type[T], message: Message) -> T:
    values: dict[str, Any] = {field.name: getattr(message, field.name) for field in fields(kind)}
    return kind(**values)
