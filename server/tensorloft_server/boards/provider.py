"""`tensorboard.data.TensorBoardDataProvider`: the series of one board, for its worker.

The caller is a board and not a user, and which board comes from the credential alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, TypeVar

import grpc
from tensorboard.data.proto import data_provider_pb2 as pb

from tensorloft._core.errors import InvalidInput, NotFound, PermissionDenied
from tensorloft_server.access.calls import RpcService, principal
from tensorloft_server.boards import projector
from tensorloft_server.boards.service import Boards
from tensorloft_server.boards.view import View
from tensorloft_server.runs.series.source import (
    Points,
    Selection,
    SeriesInfo,
    SeriesKind,
    SeriesSource,
)

S = TypeVar("S", bound=SeriesInfo | Points[Any])

_MOST_POINTS: Final = 2**31 - 1


class ProviderHandlers:
    """Answers a worker's requests for the series of its board.

    The messages are TensorBoard's own, which have no types.
    """

    def __init__(self, boards: Boards) -> None:
        self._boards = boards

    def GetExperiment(self, request: Any, context: grpc.ServicerContext) -> Any:
        board = _view(request).board
        location = board.description
        if deleted := self._boards.remains(board).deleted_count:
            location += f" ({deleted:,} of its experiments and trials deleted)"
        response = pb.GetExperimentResponse(data_location=location, name=board.description)
        response.creation_time.FromMicroseconds(board.started_us)
        return response

    def ListPlugins(self, request: Any, context: grpc.ServicerContext) -> Any:
        view = _view(request)
        names = {name for source in view.sources for name in source.plugins(view.trial_ids)}
        if self._boards.projector.has_data(view):
            names.add(projector.PLUGIN)
        return pb.ListPluginsResponse(plugins=[pb.Plugin(name=name) for name in sorted(names)])

    def ListRuns(self, request: Any, context: grpc.ServicerContext) -> Any:
        view = _view(request)
        return pb.ListRunsResponse(
            runs=[
                pb.Run(name=view.run_names[trial.id], start_time=trial.created_us / 1e6)
                for trial in view.trials
            ]
        )

    def ListScalars(self, request: Any, context: grpc.ServicerContext) -> Any:
        return _listing(request, pb.ListScalarsResponse(), SeriesKind.SCALAR)

    def ListTensors(self, request: Any, context: grpc.ServicerContext) -> Any:
        return _listing(request, pb.ListTensorsResponse(), SeriesKind.TENSOR)

    def ListBlobSequences(self, request: Any, context: grpc.ServicerContext) -> Any:
        return _listing(request, pb.ListBlobSequencesResponse(), SeriesKind.BLOBS)

    def ReadScalars(self, request: Any, context: grpc.ServicerContext) -> Any:
        if request.downsample.num_points == 1:  # HParams asks that of every curve.
            self._boards.refresh_summaries(_view(request))
        response = pb.ReadScalarsResponse()
        for data, _, values in _samples(request, response, lambda source: source.read_scalars):
            data.value.extend(values)
        return response

    def ReadTensors(self, request: Any, context: grpc.ServicerContext) -> Any:
        response = pb.ReadTensorsResponse()
        for data, _, values in _samples(request, response, lambda source: source.read_tensors):
            for tensor in values:
                data.value.add().MergeFromString(tensor)
        return response

    def ReadBlobSequences(self, request: Any, context: grpc.ServicerContext) -> Any:
        response = pb.ReadBlobSequencesResponse()
        for data, number, values in _samples(request, response, lambda each: each.read_blob_keys):
            for keys in values:
                references = [pb.BlobReference(blob_key=f"{number}-{key}") for key in keys]
                data.values.add(blob_refs=references)
        return response

    def ReadBlob(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        view: View = principal.get()
        number, _, key = request.blob_key.partition("-")
        sources = {str(number): source for number, source in enumerate(view.sources)}
        if number not in sources:
            raise NotFound("this board has no such blob; reload the page")
        for piece in sources[number].read_blob(view.trial_ids, key):
            yield pb.ReadBlobResponse(data=piece)


def service(boards: Boards) -> RpcService:
    descriptor = pb.DESCRIPTOR.services_by_name["TensorBoardDataProvider"]
    return RpcService(descriptor, ProviderHandlers(boards), authenticate=boards.view)


def _view(request: Any) -> View:
    view: View = principal.get()
    if request.experiment_id != view.board.id:
        raise PermissionDenied("the credential is for another board")
    return view


def _entries(
    request: Any, response: Any, read: Callable[[SeriesSource, Selection], Iterable[S]]
) -> Iterator[tuple[Any, int, S]]:
    """Add an entry to `response` for each series asked for, and yield it, with the number of the
    series' source and the series. Of two sources that have the same tag, the first is shown."""
    view, wanted = _view(request), request.run_tag_filter
    selection = view.select(
        request.plugin_filter.plugin_name,
        wanted.runs.names if wanted.HasField("runs") else None,
        wanted.tags.names if wanted.HasField("tags") else None,
    )
    if not selection.trial_ids:
        return
    runs: dict[int, Any] = {}
    seen = set()
    for number, source in enumerate(view.sources):
        for series in read(source, selection):
            if (series.trial_id, series.tag) in seen:
                continue
            seen.add((series.trial_id, series.tag))
            if series.trial_id not in runs:
                runs[series.trial_id] = response.runs.add(run_name=view.run_names[series.trial_id])
            yield runs[series.trial_id].tags.add(tag_name=series.tag), number, series


def _listing(request: Any, response: Any, kind: SeriesKind) -> Any:
    entries = _entries(request, response, lambda source, chosen: source.list_series(kind, chosen))
    for entry, _, series in entries:
        entry.metadata.max_step = series.max_step
        entry.metadata.max_wall_time = series.max_wall_time
        entry.metadata.summary_metadata.MergeFromString(series.summary_metadata)
        if kind is SeriesKind.BLOBS:
            entry.metadata.max_length = series.max_length
    return response


def _samples(
    request: Any,
    response: Any,
    reader: Callable[[SeriesSource], Callable[[Selection, int], Iterable[Points[Any]]]],
) -> Iterator[tuple[Any, int, Sequence[Any]]]:
    """Like `_entries`, with each entry's steps and times filled in and its values left to add."""
    most = min(request.downsample.num_points, _MOST_POINTS)
    if most < 0:
        raise InvalidInput(f"downsample.num_points is {most}; it cannot be negative")
    entries = _entries(request, response, lambda source, chosen: reader(source)(chosen, most or 1))
    for entry, number, points in entries:
        if most:
            data = entry.data
            data.step.extend(points.steps)
            data.wall_time.extend(points.wall_times)
            yield data, number, points.values
