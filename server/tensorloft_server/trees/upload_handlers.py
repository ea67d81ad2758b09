"""`UploadService`."""

from collections.abc import Iterator
from typing import Final

from grpc import ServicerContext as Context

from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft_server.access.caller import Role
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.runtime.feeds import Wait
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.wire import decode_digests, header_and_data

_LANES: Final = {
    pb.WRITE_LANE_LOCAL: "local",
    pb.WRITE_LANE_HTTP: "http",
    pb.WRITE_LANE_BUCKET: "bucket",
}


class UploadHandlers:
    """Messages in, messages out. The rules are in `Saves`."""

    def __init__(self, trees: Trees) -> None:
        self._saves = trees.saves
        self._loads = trees.loads

    def GetWriteLanes(
        self, request: pb.GetWriteLanesRequest, context: Context
    ) -> pb.GetWriteLanesResponse:
        current_caller().require(Role.EDITOR)
        return pb.GetWriteLanesResponse(
            lanes=[lane for lane, name in _LANES.items() if name in self._saves.staging.lanes],
            blob_folder=str(self._loads.blob_folder or "").encode(errors="replace").decode(),
            store_id=self._loads.store_id,
            url_host_is_guess=self._loads.url_host_is_guess,
        )

    def BeginBlob(self, request: pb.BeginBlobRequest, context: Context) -> pb.BeginBlobResponse:
        caller, staging = current_caller(), self._saves.staging
        access = staging.begin(
            self._saves.lease_of(caller, request.upload_id),
            caller.username,
            _LANES.get(request.lane, ""),
            request.size_bytes,
            request.part_bytes,
        )
        return pb.BeginBlobResponse(
            ticket=access.ticket,
            path=access.path,
            urls=access.urls,
            renew_s=staging.renew_s,
        )

    def SignPart(self, request: pb.SignPartRequest, context: Context) -> pb.SignPartResponse:
        blob = self._saves.staged_blob(current_caller(), request.ticket)
        url = self._saves.staging.sign_part(blob, request.number, request.md5)
        return pb.SignPartResponse(url=url)

    def FinishBlob(self, request: pb.FinishBlobRequest, context: Context) -> pb.FinishBlobResponse:
        self._saves.staging.finish(
            self._saves.staged_blob(current_caller(), request.ticket),
            decode_digests(request.digests),
            request.sizes_bytes[:],
            request.checksums,
            request.receipts[:],
        )
        return pb.FinishBlobResponse()

    def UploadPatches(
        self, requests: Iterator[bytes], context: Context
    ) -> pb.UploadPatchesResponse:
        first, chunks = header_and_data(pb.UploadPatchesRequest, requests)
        header = first.header
        refused = self._saves.patching.store(
            self._saves.lease_of(current_caller(), header.upload_id),
            decode_digests(header.digests),
            header.sizes_bytes[:],
            decode_digests(header.base_digests),
            chunks,
        )
        return pb.UploadPatchesResponse(refused=refused)

    def WatchRanks(
        self, request: pb.WatchRanksRequest, context: Context
    ) -> Iterator[pb.WatchRanksResponse | Wait]:
        yield from self._saves.rank_watches.watch(current_caller(), request.upload_id)
        yield pb.WatchRanksResponse()


def services(trees: Trees) -> list[RpcService]:
    descriptor = pb.DESCRIPTOR.services_by_name["UploadService"]
    handlers = UploadHandlers(trees)
    return [RpcService(descriptor, handlers, unparsed={"UploadPatches"}, watches={"WatchRanks"})]
