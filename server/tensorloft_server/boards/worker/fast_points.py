"""TensorBoard's gRPC data provider, without its calls of Python for each point of a curve."""

import functools
from typing import Any, Final, NamedTuple

from tensorboard.data import grpc_provider
from tensorboard.data.proto import data_provider_pb2 as pb


class _Point(NamedTuple):
    """Stands in for `ScalarDatum`."""

    step: int
    wall_time: float
    value: float


_new_point: Final = functools.partial(tuple.__new__, _Point)


class Provider(grpc_provider.GrpcDataProvider):  # type: ignore[misc]
    """TensorBoard's data provider, with faster ways to scalars."""

    def read_scalars(
        self,
        ctx: Any,
        *,
        experiment_id: str,
        plugin_name: str,
        downsample: int | None = None,
        run_tag_filter: Any = None,
    ) -> dict[str, dict[str, list[_Point]]]:
        request = pb.ReadScalarsRequest(
            experiment_id=experiment_id,
            plugin_filter={"plugin_name": plugin_name},
            downsample={"num_points": downsample},
        )
        grpc_provider._populate_rtf(run_tag_filter, request.run_tag_filter)
        with grpc_provider._translate_grpc_error():
            runs = self._stub.ReadScalars(request).runs
        return {run.run_name: {tag.tag_name: _points(tag.data) for tag in run.tags} for run in runs}

    def last_points(self, experiment_id: str) -> dict[str, dict[str, Any]]:
        """Return a `ScalarData` with the last point of every curve, by run and tag."""
        request = pb.ReadScalarsRequest(
            experiment_id=experiment_id,
            plugin_filter={"plugin_name": "scalars"},
            downsample={"num_points": 1},
        )
        with grpc_provider._translate_grpc_error():
            runs = self._stub.ReadScalars(request).runs
        return {run.run_name: {tag.tag_name: tag.data for tag in run.tags} for run in runs}


def _points(data: Any) -> list[_Point]:
    return list(map(_new_point, zip(data.step[:], data.wall_time[:], data.value[:], strict=True)))
