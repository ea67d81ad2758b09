"""`RecordService`."""

from grpc import ServicerContext as Context

from tensorloft.proto.v1 import records_pb2 as pb
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.runs.records.output import Part
from tensorloft_server.runs.records.samples import Sample
from tensorloft_server.runs.records.service import Records


class RecordHandlers:
    """Messages in, messages out. The rules are in `Records`."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def AppendRecord(
        self, request: pb.AppendRecordRequest, context: Context
    ) -> pb.AppendRecordResponse:
        self._records.append(
            current_caller(),
            request.trial_id,
            request.attempt_key,
            [Part(e.offset, e.text.encode(), e.unfinished.encode()) for e in request.output],
            [Sample(each.wall_time, dict(each.values)) for each in request.samples],
        )
        return pb.AppendRecordResponse()

    def ReadOutput(self, request: pb.ReadOutputRequest, context: Context) -> pb.ReadOutputResponse:
        found = self._records.output(
            current_caller(),
            request.trial_id,
            request.attempt_id,
            offset=request.offset,
            last_lines=request.last_lines,
        )
        return pb.ReadOutputResponse(
            attempt_id=found.attempt_id,
            text=found.text,
            unfinished=found.unfinished,
            next_offset=found.next_offset,
            running=found.is_running,
        )

    def ReadSystemMetrics(
        self, request: pb.ReadSystemMetricsRequest, context: Context
    ) -> pb.ReadSystemMetricsResponse:
        found = self._records.system_metrics(current_caller(), request.trial_id, request.attempt_id)
        curves = {name: pb.SystemCurve(**curve._asdict()) for name, curve in found.items()}
        return pb.ReadSystemMetricsResponse(curves=curves)


def services(records: Records) -> list[RpcService]:
    return [RpcService(pb.DESCRIPTOR.services_by_name["RecordService"], RecordHandlers(records))]
