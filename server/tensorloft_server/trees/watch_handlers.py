"""`WatchService`."""

from collections.abc import Iterator
from typing import Final

import grpc

from tensorloft._core.limits import KIB
from tensorloft.proto.v1 import watch_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.runtime.feeds import Wait, map_news
from tensorloft_server.trees.watch_patches import Patches
from tensorloft_server.trees.watches import News, Watches
from tensorloft_server.trees.wire import decode_digests, encode_version

_MESSAGE_BYTES: Final = 128 * KIB
"""Small, so that a follower decodes one message while the next is on its way."""


class WatchHandlers:
    """Decodes the RPCs of `WatchService`, whose rules are in `Watches` and `Patches`."""

    def __init__(self, watches: Watches, patches: Patches) -> None:
        self._watches = watches
        self._patches = patches

    def WatchVersions(
        self, request: pb.WatchVersionsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.WatchVersionsResponse | Wait]:
        after_number = request.after_number if request.HasField("after_number") else None
        news = self._watches.watch(current_caller(), request.ref, request.cursor, after_number)
        return map_news(_encode_news, news)

    def ReadPatches(
        self, request: pb.ReadPatchesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReadPatchesResponse]:
        digests, base_digests = map(decode_digests, (request.digests, request.base_digests))
        response, size_bytes = pb.ReadPatchesResponse(), 0
        for run in self._patches.read(current_caller(), request.ref, digests, base_digests):
            size_bytes += response.runs.add(**run._asdict()).ByteSize()
            if size_bytes >= _MESSAGE_BYTES:
                yield response
                response, size_bytes = pb.ReadPatchesResponse(), 0
        if size_bytes:
            yield response


def _encode_news(news: News) -> pb.WatchVersionsResponse:
    return pb.WatchVersionsResponse(
        versions=map(encode_version, news.versions),
        cursor=news.cursor,
        current=encode_version(news.current) if news.current else None,
    )


def services(watches: Watches, patches: Patches) -> list[RpcService]:
    descriptor = pb.DESCRIPTOR.services_by_name["WatchService"]
    return [RpcService(descriptor, WatchHandlers(watches, patches), watches=("WatchVersions",))]
