"""Space, compaction, collection, checking and backup."""

import os
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from tensorloft._api.session import Session
from tensorloft._core.names import utf8
from tensorloft._core.progress import Progress
from tensorloft._core.refs import tree_name
from tensorloft.proto.v1 import admin_pb2 as pb

T = TypeVar("T", "Usage", "UsageRow", "DiskUsage", "Collected", "Compacted", "Damage")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The space that one workspace takes."""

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
    media_bytes: int = 0
    """Images and other large logged values, in the blobs."""
    catalog_bytes: int = 0
    """Points, small logged values and manifests, in the database."""
    used_bytes: int = 0
    """`live_bytes`, `media_bytes` and `catalog_bytes`. The quota bounds this plus the trash."""
    trash_bytes: int = 0
    """What only the trash holds."""
    garbage_bytes: int = 0
    """The part of `stored_bytes` that nothing needs."""
    quota_bytes: int | None = None
    refusal_time: datetime | None = None
    """When a write was last refused, to within ten minutes. None after a day with no refusal."""
    refusal_reason: str = ""
    """Why it was: "quota" or "disk full"."""


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """The space that one user, experiment or tree takes. What several share counts for each."""

    workspace: str
    name: str
    """Empty for what belongs to no experiment, or to no known user."""
    version_count: int
    version_bytes: int
    """The distinct tensors of its versions, as those are stored, and their manifests."""
    series_bytes: int
    """What its trials have logged."""

    @property
    def used_bytes(self) -> int:
        """The two together."""
        return self.version_bytes + self.series_bytes


@dataclass(frozen=True, kw_only=True)
class DiskUsage:
    """What the server's database takes, and the room that is left."""

    database_bytes: int | None
    """With its indexes, and what is free inside it. None for anyone but a server admin."""
    free_bytes: int | None
    """For blobs. None on S3, and for anyone but a server admin."""


@dataclass(frozen=True, kw_only=True)
class Collected:
    """What one collection of garbage did."""

    freed_bytes: int
    removed_blob_count: int
    rewritten_pack_count: int
    abandoned_upload_count: int
    paused: bool
    """A backup was being taken, so blobs were left for later."""
    emptied_count: int = 0
    """The trash's entries that were removed for good."""
    catalog_freed_bytes: int = 0
    """What the database gave back to its disk. `freed_bytes` is of the blobs."""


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


@dataclass(frozen=True, kw_only=True)
class Repaired:
    """What one repair did, and what it could not."""

    piece_count: int
    """Of those taken from the backup. The patches that rest on them are mended too."""
    size_bytes: int
    damage: list[Damage]
    """What a deep check still finds."""


def usage(session: Session) -> list[Usage]:
    rows = session.admin.GetUsage(pb.GetUsageRequest()).workspaces
    return [_decode(Usage, row) for row in rows]


def usage_by(session: Session, by: str) -> list[UsageRow]:
    utf8(by, "by")
    request = pb.GetUsageBreakdownRequest(by=by)

    def attempt() -> list[UsageRow]:
        responses = session.admin.GetUsageBreakdown(request)
        return [_decode(UsageRow, row) for response in responses for row in response.rows]

    return session.connection.retrying(attempt)


def disk_usage(session: Session) -> DiskUsage:
    return _decode(DiskUsage, session.admin.GetUsage(pb.GetUsageRequest()))


def gc(session: Session, empty_trash: bool) -> Collected:
    request = pb.CollectGarbageRequest(empty_trash=empty_trash)
    return _decode(Collected, session.admin.CollectGarbage(request, timeout=None))


def compact(session: Session, name: str | None, progress: Progress | None) -> Compacted:
    request = pb.CompactHistoryRequest(name="" if name is None else tree_name(name))

    def attempt() -> Compacted:
        response = pb.CompactHistoryResponse()
        for response in session.admin.CompactHistory(request):
            if progress:
                progress(response.done_bytes, response.total_bytes)
        return _decode(Compacted, response)

    return session.connection.retrying(attempt)


def fsck(
    session: Session, deep: bool = False, *, trash: bool = False, progress: Progress | None = None
) -> list[Damage]:
    def attempt() -> list[Damage]:
        found = []
        for response in session.admin.CheckStore(pb.CheckStoreRequest(deep=deep, trash=trash)):
            found += [_decode(Damage, each) for each in response.damage]
            if progress:
                progress(response.checked_bytes, response.total_bytes)
        return found

    return session.connection.retrying(attempt)


def backup(
    session: Session, folder: str | os.PathLike[str], *, progress: Progress | None = None
) -> int:
    from tensorloft._api.backup import back_up

    return back_up(session.connection, Path(folder).expanduser(), progress)


def _decode(kind: type[T], message: Message) -> T:
    values: dict[str, Any] = {field.name: getattr(message, field.name) for field in fields(kind)}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            values[field.name] = None
        elif isinstance(value := values.get(field.name), Timestamp):
            values[field.name] = value.ToDatetime(UTC)
    return kind(**values)
