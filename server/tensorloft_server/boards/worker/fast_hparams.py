"""TensorBoard's HParams plugin, with the same answers for less work on each metric of each run.

It reads every curve's last point once for a request, and never lists the curves.
"""

import math
from collections.abc import Mapping, Set
from contextvars import ContextVar
from typing import Any, Final

from tensorboard.plugins.hparams import (
    api_pb2,
    backend_context,
    hparams_plugin,
    list_session_groups,
    metrics,
)

_INT32: Final = range(-(2**31), 2**31)
_OF_CHECKPOINTS: Final = ("checkpoint_norm", "checkpoint_nonfinite")

_last_points: Final[ContextVar[Any]] = ContextVar("last points", default=None)
"""Those of the request being answered, each of which runs in a context of its own."""


class HParamsPlugin(hparams_plugin.HParamsPlugin):  # type: ignore[misc]
    """The stock routes, on the faster parts below."""

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self._context = _Context(context)
        list_session_groups.Handler = _Handler


class _Context(backend_context.Context):  # type: ignore[misc]
    """Answers both of the plugin's questions about scalars from one call to the server."""

    def scalars_metadata(self, ctx: Any, experiment_id: str) -> Any:
        """The plugin looks only at the runs and the tags."""
        return self.read_last_scalars(ctx, experiment_id, None)

    def _compute_metric_names(self, *arguments: Any) -> Any:
        """The page shows the first few metrics, so those that the user logged come first."""
        names = super()._compute_metric_names(*arguments)
        return sorted(names, key=lambda name: name[0].partition("/")[0] in _OF_CHECKPOINTS)

    def read_last_scalars(self, ctx: Any, experiment_id: str, run_tag_filter: Any) -> Any:
        """Return `Provider.last_points`. The plugin looks up the ones that it wants."""
        if _last_points.get() is None:
            _last_points.set(self.tb_context.data_provider.last_points(experiment_id))
        return _last_points.get()


class _Handler(list_session_groups.Handler):  # type: ignore[misc]
    """Lists session groups. Only those on the page asked for get all their metrics' messages."""

    def _build_session_groups(self, run_to_tag_to_content: Any, metric_infos: Any) -> Any:
        request = self._request
        not_finite = {
            tag
            for by_tag in self._points().values()
            for tag, data in by_tag.items()
            if data.value and not math.isfinite(data.value[0])
        }
        used = [each.metric for each in request.col_params if _decides(each, not_finite)]
        used.append(request.aggregation_metric)
        self._metric_infos = metric_infos
        deciding = [info for info in metric_infos if info.name in used]
        return super()._build_session_groups(run_to_tag_to_content, deciding)

    def _create_response(self, session_groups: Any) -> Any:
        response = super()._create_response(session_groups)
        if points := self._points():
            for group in response.session_groups:
                for session in group.sessions:
                    del session.metric_values[:]
                    session.metric_values.extend(
                        self._build_session_metric_values(self._metric_infos, session.name, points)
                    )
                self._aggregate_metrics(group)
        return response

    def _points(self) -> Any:
        read = self._backend_context.read_last_scalars
        return read(None, self._experiment_id, None) if self._include_metrics else {}

    def _build_session_metric_values(
        self, metric_infos: Any, session_name: str, points: Mapping[str, Mapping[str, Any]]
    ) -> list[Any]:
        values = []
        for info in metric_infos:
            run, tag = metrics.run_tag_from_session_and_metric(session_name, info.name)
            if (data := points.get(run, {}).get(tag)) is not None and data.step:
                # The message has 32 bits for a step, and a run may count tokens.
                step = min(max(data.step[0], _INT32[0]), _INT32[-1])
                values.append(
                    api_pb2.MetricValue(
                        name=info.name,
                        wall_time_secs=data.wall_time[0],
                        training_step=step,
                        value=data.value[0],
                    )
                )
        return values


def _decides(column: Any, not_finite: Set[str]) -> bool:
    """Say whether a column is a metric by which groups are sorted or left out.

    The page sends an endless interval for every metric, which leaves out only NaN.
    """
    if not column.HasField("metric"):
        return False
    if column.order or column.exclude_missing_values or column.metric.tag in not_finite:
        return True
    interval = column.filter_interval
    is_open = interval.min_value == -math.inf and interval.max_value == math.inf
    return column.WhichOneof("filter") is not None and not is_open
