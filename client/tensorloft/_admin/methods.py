"""Space, collection, checking and backup."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensorloft._base import LoftBase
from tensorloft._trees.upload import Progress
from tensorloft.proto.v1 import admin_pb2 as pb
from tensorloft.proto.v1.admin_pb2_grpc import AdminServiceStub

T = TypeVar("T", "Usage", "Collected", "Damage")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The space that one workspace's trees take."""

    workspace: str
    tree_count: int
    version_count: int
    logical_bytes: int
    """What the versions would take if none shared anything."""
    live_bytes: int
    """The distinct tensors that they use."""
    stored_bytes: int
    """The blobs, with what has not been collected yet."""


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
class Damage:
    """One finding of a check. The fields that do not apply are empty."""

    workspace: str
    ref: str
    tensor: str
    problem: str


class AdminMethods(LoftBase):
    def usage(self) -> list[Usage]:
        """Return the space used by this workspace, or for a server admin by each."""
        rows = self._admin.GetUsage(pb.GetUsageRequest()).workspaces
        return [_decode(Usage, row) for row in rows]

    def gc(self) -> Collected:
        """Remove now the bytes that no version needs. For server admins."""
        return _decode(
            Collected, self._admin.CollectGarbage(pb.CollectGarbageRequest(), timeout=None)
        )

    def fsck(self, deep: bool = False, *, progress: Progress | None = None) -> list[Damage]:
        """Check the whole store, and return what is damaged. For server admins.

        The quick check finds blobs that are missing or short. A `deep` one reads every byte.
        """
        found = []
        for response in self._admin.CheckStore(pb.CheckStoreRequest(deep=deep)):
            found += [_decode(Damage, each) for each in response.damage]
            if progress:
                progress(response.checked_bytes, response.total_bytes)
        return found

    def backup(self, folder: str | os.PathLike[str], *, progress: Progress | None = None) -> int:
        """Copy the whole store, as it is at one instant, into a folder here. For server admins.

        An earlier backup in that folder is brought up to date, and stays whole until the new one
        is. Returns the bytes that were copied.

        Raises:
            CorruptData: The backup is complete, but the store was already damaged.
        """
        from tensorloft._admin.backing_up import back_up

        return back_up(self._connection, Path(folder).expanduser(), progress)

    @property
    def _admin(self) -> AdminServiceStub:
        return self._connection.stub(AdminServiceStub)


def _decode(kind: type[T], message: Message) -> T:
    values: dict[str, Any] = {field.name: getattr(message, field.name) for field in fields(kind)}
    return kind(**values)
