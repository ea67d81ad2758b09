"""`AdminService` and `TrashService`."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import asdict
from itertools import chain
from typing import Any, Final

from grpc import ServicerContext as Context
from xxhash import xxh3_128

from tensorloft._values.blocks import View
from tensorloft._values.framing import framed
from tensorloft.proto.v1 import admin_pb2 as pb
from tensorloft.proto.v1 import trash_pb2
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.admin.checker import Checked
from tensorloft_server.admin.service import Admin
from tensorloft_server.admin.trash import Trash, TrashEntry
from tensorloft_server.admin.usage import WorkspaceUsage
from tensorloft_server.storage.store import FORMAT_VERSION
from tensorloft_server.trees import wire

_ROWS_PER_MESSAGE: Final = 1000


class AdminHandlers:
    """Decodes the RPCs of `AdminService`, whose rules are in `Admin`."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> pb.GetUsageResponse:
        caller, usage = current_caller(), self._admin.usage
        rows = map(_encode_usage, usage.of_workspaces(caller))
        disk = asdict(usage.of_disk(caller)) if caller.is_admin else {}
        return pb.GetUsageResponse(workspaces=rows, **disk)

    def GetUsageBreakdown(
        self, request: pb.GetUsageBreakdownRequest, context: Context
    ) -> Iterator[pb.GetUsageBreakdownResponse]:
        for some in _in_messages(self._admin.usage.breakdown(current_caller(), request.by)):
            yield pb.GetUsageBreakdownResponse(rows=[pb.UsageRow(**each) for each in some])

    def CollectGarbage(
        self, request: pb.CollectGarbageRequest, context: Context
    ) -> pb.CollectGarbageResponse:
        done = self._admin.collect(current_caller(), request.empty_trash)
        return pb.CollectGarbageResponse(**asdict(done))

    def CompactHistory(
        self, request: pb.CompactHistoryRequest, context: Context
    ) -> Iterator[pb.CompactHistoryResponse]:
        names = pb.CompactHistoryResponse.DESCRIPTOR.fields_by_name
        for done in self._admin.compact(current_caller(), request.name):
            yield pb.CompactHistoryResponse(**{name: getattr(done, name) for name in names})

    def CheckStore(
        self, request: pb.CheckStoreRequest, context: Context
    ) -> Iterator[pb.CheckStoreResponse]:
        progress = Checked(0, 0)
        for event in self._admin.check(current_caller(), request.deep, request.trash):
            if isinstance(event, Checked):
                progress = event
            damage = [] if event is progress else [pb.Damage(**asdict(event))]
            yield pb.CheckStoreResponse(**asdict(progress), damage=damage)

    def ListDamagedPieces(
        self, request: pb.ListDamagedPiecesRequest, context: Context
    ) -> Iterator[pb.ListDamagedPiecesResponse]:
        for some in _in_messages(self._admin.repairs.damaged(current_caller())):
            yield pb.ListDamagedPiecesResponse(pieces=[pb.DamagedPiece(**each) for each in some])

    def RepairPieces(self, requests: Iterator[bytes], context: Context) -> pb.RepairPiecesResponse:
        first, chunks = wire.header_and_data(pb.RepairPiecesRequest, requests)
        header, digests = first.header, wire.decode_digests(first.header.digests)
        self._admin.repairs.replace(
            current_caller(), header.workspace_id, digests, header.sizes_bytes[:], chunks
        )
        return pb.RepairPiecesResponse()

    def Backup(
        self, requests: Iterator[pb.BackupRequest], context: Context
    ) -> Iterator[pb.BackupResponse | bytes]:
        first = next(requests, pb.BackupRequest())
        held = (key for request in chain([first], requests) for key in request.held_blob_keys)
        with self._admin.backup(current_caller(), first.store_id, held) as snapshot:
            yield pb.BackupResponse(
                header=pb.BackupHeader(
                    store_id=self._admin.store_id,
                    format_version=FORMAT_VERSION,
                    total_bytes=snapshot.total_bytes,
                )
            )
            yield from _file("", snapshot.catalog_file(), ())
            for key in snapshot.blobs.held_keys:
                yield pb.BackupResponse(start=pb.BackupFile(blob_key=key, held=True))
            for key, _, chunks in snapshot.blobs:
                yield from _file(key, chunks, snapshot.blobs.problems)
        yield pb.BackupResponse(
            summary=pb.BackupSummary(damaged_piece_count=len(snapshot.blobs.problems))
        )


class TrashHandlers:
    """Decodes the RPCs of `TrashService`, whose rules are in `Trash`."""

    def __init__(self, trash: Trash) -> None:
        self._trash = trash

    def ListTrash(
        self, request: trash_pb2.ListTrashRequest, context: Context
    ) -> trash_pb2.ListTrashResponse:
        page, token = self._trash.entries(
            current_caller(), request.page_size, request.page_token, request.search
        )
        return trash_pb2.ListTrashResponse(entries=map(_encode_entry, page), next_page_token=token)

    def Undelete(
        self, request: trash_pb2.UndeleteRequest, context: Context
    ) -> trash_pb2.UndeleteResponse:
        count = self._trash.restore(
            current_caller(), request.target, request.new_name, request.request_id
        )
        return trash_pb2.UndeleteResponse(restored_count=count)


def _in_messages(rows: Sequence[Any]) -> Iterator[list[dict[str, Any]]]:
    """Yield the fields of as many dataclasses as one message should have."""
    for start in range(0, len(rows), _ROWS_PER_MESSAGE):
        yield [asdict(row) for row in rows[start : start + _ROWS_PER_MESSAGE]]


def _encode_usage(usage: WorkspaceUsage) -> pb.WorkspaceUsage:
    figures = asdict(usage)
    if refused_us := figures.pop("refused_us"):
        figures["refusal_time"] = timestamp(refused_us)
    return pb.WorkspaceUsage(**figures)


def _encode_entry(entry: TrashEntry) -> trash_pb2.TrashEntry:
    return trash_pb2.TrashEntry(
        id=entry.id,
        kind=entry.kind,
        name=entry.name,
        deleted_by=entry.deleted_by,
        delete_time=timestamp(entry.deleted_us),
        expire_time=timestamp(entry.expires_us),
        size_bytes=entry.size_bytes,
        checkpoint_count=entry.checkpoint_count,
    )


def _file(key: str, chunks: Iterable[View], problems: Sized) -> Iterator[pb.BackupResponse | bytes]:
    """`problems` grows as `chunks` finds them."""
    hasher, known = xxh3_128(), len(problems)

    def hashed(chunk: View) -> View:
        hasher.update(chunk)
        return chunk

    yield pb.BackupResponse(start=pb.BackupFile(blob_key=key))
    yield from framed(map(hashed, chunks))
    yield pb.BackupResponse(
        end=pb.BackupFileEnd(checksum=hasher.digest(), damaged=len(problems) > known)
    )


def services(admin: Admin) -> list[RpcService]:
    return [
        RpcService(
            pb.DESCRIPTOR.services_by_name["AdminService"],
            AdminHandlers(admin),
            unparsed={"RepairPieces"},
        ),
        RpcService(
            trash_pb2.DESCRIPTOR.services_by_name["TrashService"], TrashHandlers(admin.trash)
        ),
    ]
