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
    """The storage that one workspace uses."""

    workspace: str
    tree_count: int
    version_count: int
    logical_bytes: int
    """The size that the versions would have if they shared no data."""
    live_bytes: int
    """The stored size of the distinct tensors that the versions need."""
    stored_bytes: int
    """The size of the blobs, including garbage that has not been collected yet."""
    plain_bytes: int = 0
    """The size that the versions' distinct tensors would have without compaction."""
    base_bytes: int = 0
    """The part of `live_bytes` that no version uses directly, but that patches are based on."""
    media_bytes: int = 0
    """Images and other large logged values, which are stored in blobs."""
    catalog_bytes: int = 0
    """Points, small logged values and manifests, which are stored in the database."""
    used_bytes: int = 0
    """`live_bytes + media_bytes + catalog_bytes`. The quota applies to this sum plus the trash."""
    trash_bytes: int = 0
    """The size of the data that only entries in the trash use."""
    garbage_bytes: int = 0
    """The part of `stored_bytes` that nothing needs."""
    quota_bytes: int | None = None
    refusal_time: datetime | None = None
    """When a write was last refused, to within ten minutes. None if none was in the last day."""
    refusal_reason: str = ""
    """Why that write was refused: "quota" or "disk full"."""


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """The storage that one user, experiment or tree uses. Shared data counts in every row."""

    workspace: str
    name: str
    """Empty for data that belongs to no experiment, or to no known user."""
    version_count: int
    version_bytes: int
    """The stored size of the versions' distinct tensors and manifests."""
    series_bytes: int
    """The size of the data that the trials have logged."""

    @property
    def used_bytes(self) -> int:
        """The sum of `version_bytes` and `series_bytes`."""
        return self.version_bytes + self.series_bytes


@dataclass(frozen=True, kw_only=True)
class DiskUsage:
    """The size of the server's database, and the server's free disk space."""

    database_bytes: int | None
    """Includes indexes and free space inside the database. None except for server admins."""
    free_bytes: int | None
    """The disk space left for blobs. None on S3, and for anyone but a server admin."""


@dataclass(frozen=True, kw_only=True)
class Collected:
    """The result of one garbage collection."""

    freed_bytes: int
    removed_blob_count: int
    rewritten_pack_count: int
    abandoned_upload_count: int
    paused: bool
    """Whether a running backup made the server leave the blobs for a later collection."""
    emptied_count: int = 0
    """How many entries were permanently removed from the trash."""
    catalog_freed_bytes: int = 0
    """The disk space that the database released. `freed_bytes` counts only blobs."""


@dataclass(frozen=True, kw_only=True)
class Compacted:
    """The result of one compaction."""

    compacted_piece_count: int
    before_bytes: int
    """The size of the compacted pieces before the compaction."""
    after_bytes: int
    """The size of the same pieces now."""
    expanded_piece_count: int
    """Pieces that were decompressed again, because a newest or aliased version uses them."""
    damaged_piece_count: int
    """Pieces that were found damaged, and left as they are. `fsck` names their tensors."""
    paused: bool
    """Whether a backup was running. If so, a later garbage collection frees the old data."""


@dataclass(frozen=True, kw_only=True)
class Damage:
    """One problem that `Loft.fsck` found. The fields that do not apply are empty."""

    workspace: str
    ref: str
    tensor: str
    problem: str


@dataclass(frozen=True, kw_only=True)
class Repaired:
    """The result of `Loft.repair`: what was repaired, and what is still damaged."""

    piece_count: int
    """How many pieces were copied from the backup. Patches based on them are repaired too."""
    size_bytes: int
    damage: list[Damage]
    """The damage that a deep check still finds after the repair."""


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
