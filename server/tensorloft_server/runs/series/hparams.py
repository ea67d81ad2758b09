"""The hyperparameters that a trial shows, as listings, searches and boards read them.

`trial_hparams` has the exact values, for listings and searches. Boards read their nearest forms
from the metadata of one series, where TensorBoard keeps them, and where event files put them.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Final

import sqlalchemy as sa
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tensorloft._core.limits import HPARAMS_BYTES
from tensorloft._values.hparams import Hparam, from_nearest_form, nearest_form
from tensorloft_server.runs.series import summaries
from tensorloft_server.runs.series.batch import Batch, tag_digest
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.numbers import number_in, remainder_of
from tensorloft_server.runs.tables import series, trial_hparams

TAG: Final = "_hparams_/session_start_info"
_HOLDS_THEM: Final = sa.and_(series.c.tag_digest == tag_digest(TAG), series.c.plugin == "hparams")
_FIELDS: Final = {bool: "bool_value", float: "number_value", str: "string_value"}


def indexed(connection: sa.Connection, trial_ids: Sequence[int]) -> dict[int, dict[str, Hparam]]:
    """Return what `trial_hparams` has for a page of trials."""
    query = sa.select(*trial_hparams.c["trial_id", "name", "value_json"])
    found: dict[int, dict[str, Hparam]] = {each: {} for each in trial_ids}
    for trial_id, name, text in connection.execute(
        query.where(trial_hparams.c.trial_id.in_(trial_ids))
    ):
        found[trial_id][name.decode()] = json.loads(text)
    return found


def read(connection: sa.Connection, trial_id: int) -> dict[str, Hparam]:
    """Return a trial's hyperparameters, with any that are not indexed yet."""
    values = _session(connection, trial_id).hparams
    nearest = {
        name: from_nearest_form(getattr(value, form))
        for name, value in values.items()
        if (form := value.WhichOneof("kind")) in _FIELDS.values()
    }
    return nearest | indexed(connection, [trial_id])[trial_id]


def _session(connection: sa.Connection, trial_id: int) -> Any:
    query = sa.select(series.c.summary_metadata).where(_HOLDS_THEM, series.c.trial_id == trial_id)
    content = SummaryMetadata.FromString(connection.scalar(query) or b"").plugin_data.content
    try:
        return HParamsPluginData.FromString(content).session_start_info
    except DecodeError:  # The content came from an event file, unchecked.
        return HParamsPluginData().session_start_info


def index(connection: sa.Connection, trial_id: int, values: Mapping[str, Hparam]) -> None:
    connection.execute(trial_hparams.delete().where(trial_hparams.c.trial_id == trial_id))
    if rows := [{"trial_id": trial_id, **_row(*each)} for each in values.items()]:
        connection.execute(trial_hparams.insert(), rows)


def replace(
    connection: sa.Connection, trial_id: int, values: Mapping[str, Hparam], begin_time: float = 0
) -> Batch:
    """Make `values` the trial's, and return a point that makes their series if need be."""
    is_checked = bool(begin_time)  # What has been accepted is never refused later.
    begin_time = begin_time or _session(connection, trial_id).start_time_secs
    content = HParamsPluginData(session_start_info={"start_time_secs": begin_time})
    for name, value in values.items():
        nearest = nearest_form(value)
        setattr(content.session_start_info.hparams[name], _FIELDS[type(nearest)], nearest)
    if is_checked:
        HPARAMS_BYTES.check(content.ByteSize(), f"trial {trial_id}")
    datum = summaries.hparams(TAG, content.SerializeToString())
    ours = series.update().where(_HOLDS_THEM, series.c.trial_id == trial_id)
    connection.execute(ours.values(summary_metadata=datum.summary_metadata))
    index(connection, trial_id, values)
    marker = BatchBuilder()
    marker.add(datum, step=0, wall_time=begin_time, place=0)
    return marker.batch(begin_time)


def searchable(text: str) -> str:
    """Return `text` as both databases can hold it."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _row(name: str, value: Hparam) -> dict[str, Any]:
    number: Any = number_in(value) if isinstance(value, str) else value
    nearest = nearest_form(number)
    is_number = not (isinstance(nearest, str) or math.isnan(nearest))
    return {
        "name_digest": tag_digest(name),
        "number": float(nearest) if is_number else None,
        "remainder": remainder_of(number) if is_number else None,
        "text": searchable(value) if isinstance(value, str) else None,
        "name": name.encode(),
        "value_json": json.dumps(value),
    }
