"""A trial's hyperparameters, which TensorBoard keeps in the metadata of one series."""

from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tensorloft._core.limits import HPARAMS_BYTES
from tensorloft_server.runs import summaries
from tensorloft_server.runs.batch import tag_digest
from tensorloft_server.runs.tables import series

Hparam = bool | float | str

_TAG: Final = "_hparams_/session_start_info"
_HOLDS_THEM: Final = sa.and_(series.c.tag_digest == tag_digest(_TAG), series.c.plugin == "hparams")


def read(connection: sa.Connection, trial_id: int) -> dict[str, Hparam]:
    query = sa.select(series.c.summary_metadata).where(_HOLDS_THEM, series.c.trial_id == trial_id)
    content = SummaryMetadata.FromString(connection.scalar(query) or b"").plugin_data.content
    try:
        values = HParamsPluginData.FromString(content).session_start_info.hparams
    except DecodeError:  # The content came from an event file, unchecked.
        return {}
    return {
        name: getattr(value, form)
        for name, value in values.items()
        if (form := value.WhichOneof("kind")) in ("bool_value", "number_value", "string_value")
    }


def update(
    connection: sa.Connection, trial_id: int, values: Mapping[str, Hparam], begin_time: float
) -> summaries.Datum:
    """Merge `values` into the series if it exists, and return a point that makes it if not."""
    content = HParamsPluginData(session_start_info={"start_time_secs": begin_time})
    for name, value in {**read(connection, trial_id), **values}.items():
        form = {bool: "bool_value", float: "number_value", str: "string_value"}[type(value)]
        setattr(content.session_start_info.hparams[name], form, value)
    HPARAMS_BYTES.check(content.ByteSize(), f"trial {trial_id}")
    datum = summaries.hparams(_TAG, content.SerializeToString())
    ours = series.update().where(_HOLDS_THEM, series.c.trial_id == trial_id)
    connection.execute(ours.values(summary_metadata=datum.summary_metadata))
    return datum
