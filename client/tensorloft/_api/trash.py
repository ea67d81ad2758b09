"""Listing the trash, and restoring from it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tensorloft._api.session import Session
from tensorloft._core.names import check_name, utf8
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.paging import items
from tensorloft._values.versions import Version, ref_text
from tensorloft.proto.v1 import trash_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class TrashEntry:
    """A version, trial or experiment that was deleted, and can be restored."""

    id: str
    """An id such as "trial:12", which distinguishes entries that have the same name."""
    kind: str
    """One of "version", "trial" and "experiment"."""
    name: str
    """`NAME@N`, `EXPERIMENT/TRIAL` or `EXPERIMENT`."""
    deleted_by: str
    deleted: datetime
    expires: datetime
    """The entry is removed sooner if a write to its workspace needs the space, or if an admin
    empties the trash.
    """
    size_bytes: int | None
    """The size of a version's tensors, or of the checkpoints in `checkpoint_count`. Other versions
    may share some of this data.
    """
    checkpoint_count: int = 0
    """How many checkpoints were deleted with the trial or experiment, and are restored with it."""


def entries(session: Session, search: str) -> list[TrashEntry]:
    utf8(search, "search")
    return [
        TrashEntry(
            id=each.id,
            kind=each.kind,
            name=each.name,
            deleted_by=each.deleted_by,
            deleted=each.delete_time.ToDatetime(UTC),
            expires=each.expire_time.ToDatetime(UTC),
            size_bytes=each.size_bytes if each.HasField("size_bytes") else None,
            checkpoint_count=each.checkpoint_count,
        )
        for each in items(session.trash.ListTrash, pb.ListTrashRequest(search=search), "entries")
    ]


def undelete(session: Session, target: str | Version | TrashEntry, name: str | None) -> int:
    if isinstance(target, Version | TrashEntry):
        target = ref_text(target) if isinstance(target, Version) else target.id
    utf8(target, "what to restore")
    request = pb.UndeleteRequest(
        target=target,
        new_name="" if name is None else check_name(name, "new"),
        request_id=new_request_id(),
    )
    return session.trash.Undelete(request, timeout=None).restored_count
