"""The RPCs of programs."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from tensorloft._values.findings import encode_difference, encode_finding
from tensorloft._values.framing import MESSAGE_BYTES, framed
from tensorloft._values.statistics import encode_diff, encode_stats
from tensorloft._values.structure.paths import decode_path
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.programs.running import Outcome
from tensorloft_server.programs.service import Programs
from tensorloft_server.trees.wire import encode_version

M = TypeVar("M", bound=Message)


class ProgramHandlers:
    """Messages in, messages out. The rules are in `Programs`."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def GetStats(
        self, request: pb.GetStatsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GetStatsResponse]:
        path = decode_path(request.path)
        found = self._programs.stats(current_caller(), request.ref, path, context.is_active)
        return (pb.GetStatsResponse(tensors=page) for page in _pages(map(encode_stats, found)))

    def Diff(
        self, request: pb.DiffRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.DiffResponse]:
        caller, path = current_caller(), decode_path(request.path)
        found = self._programs.diff(caller, request.ref_a, request.ref_b, path, context.is_active)
        leaves = map(encode_diff, found[: request.limit or None])
        return (pb.DiffResponse(leaves=page) for page in _pages(leaves))

    def ListFindings(
        self, request: pb.ListFindingsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ListFindingsResponse]:
        found = self._programs.list_findings(current_caller(), request.trial_id, context.is_active)
        pages = _pages(map(encode_finding, found))
        return (pb.ListFindingsResponse(findings=page) for page in pages)

    def GetFirstDifference(
        self, request: pb.GetFirstDifferenceRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GetFirstDifferenceResponse]:
        names = request.name_a, request.name_b
        if found := self._programs.first_difference(current_caller(), *names, context.is_active):
            yield from encode_difference(found)

    def GetLastFinite(
        self, request: pb.GetLastFiniteRequest, context: grpc.ServicerContext
    ) -> pb.GetLastFiniteResponse:
        version = self._programs.last_finite(
            current_caller(), request.trial_id, context.is_active, request.attempt_key
        )
        return pb.GetLastFiniteResponse(version=encode_version(version))

    def GetFirstNonfinite(
        self, request: pb.GetFirstNonfiniteRequest, context: grpc.ServicerContext
    ) -> pb.GetFirstNonfiniteResponse:
        caller = current_caller()
        version = self._programs.first_nonfinite(
            caller, request.trial_id, context.is_active, request.attempt_key
        )
        return pb.GetFirstNonfiniteResponse(version=encode_version(version))

    def RunProgram(
        self, request: pb.RunProgramRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.RunProgramResponse | bytes]:
        outcomes: list[Outcome] = []

        def data(parts: Iterable[bytes | Outcome]) -> Iterator[bytes]:
            for part in parts:
                if isinstance(part, Outcome):
                    outcomes.append(part)
                else:
                    yield part

        with closing(self._programs.run(current_caller(), request, context.is_active)) as parts:
            yield from framed(data(parts))
        yield from _encode_outcome(*outcomes)


def _encode_outcome(outcome: Outcome) -> Iterator[pb.RunProgramResponse]:
    for start in range(0, len(outcome.manifest), MESSAGE_BYTES):
        yield pb.RunProgramResponse(manifest=outcome.manifest[start : start + MESSAGE_BYTES])
    yield pb.RunProgramResponse(
        outcome=pb.ProgramOutcome(
            tensors_read=outcome.tensors_read,
            bytes_read=outcome.bytes_read,
            version=encode_version(outcome.version) if outcome.version else None,
        )
    )


def _pages(rows: Iterable[M]) -> Iterator[list[M]]:
    page: list[M] = []
    size_bytes = 0
    for row in rows:
        page.append(row)
        size_bytes += row.ByteSize()
        if size_bytes >= MESSAGE_BYTES // 4:
            yield page
            page, size_bytes = [], 0
    if page:
        yield page


def services(programs: Programs) -> list[RpcService]:
    return [RpcService(pb.DESCRIPTOR.services_by_name["ProgramService"], ProgramHandlers(programs))]
