"""The text of `where` and `order_by`. What is accepted must be SQL that runs, and has columns."""

import warnings
from contextlib import suppress

import sqlalchemy as sa

import tensorloft_server.domains  # noqa: F401  (Declares every table.)
from tensorloft import InvalidInput
from tensorloft_server.runs.search import language as search
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.storage.schema import metadata
from tensorloft_server.web.console import columns

_DATABASE = sa.create_engine("sqlite://", query_cache_size=0)
metadata.create_all(_DATABASE)


def seeds() -> list[bytes]:
    return [
        b"0 < opt.lr <= 1e-3 and not (state == 'failed' or warm) and 'a' in name",
        b"hparam('a/b') not in [1, -inf, 'x', None, [2]] or min(\"loss\") != null",
        b"-last('val, loss'), user desc, experiment ASC",
        b"'a' not in labels or labels == [] or '2026-03-01 12:00+01:00' < created == '2026-03-02'",
    ]


def check(data: bytes) -> None:
    text = data.decode(errors="replace")  # It arrives as a protobuf string.
    query = sa.select(trials.c.id).join(experiments, trials.c.experiment_id == experiments.c.id)
    with warnings.catch_warnings(action="ignore"), _DATABASE.connect() as connection:
        with suppress(InvalidInput):
            connection.execute(query.where(search.condition(text)))
        with suppress(InvalidInput):
            connection.execute(query.order_by(*search.ordering(text)))
        with suppress(InvalidInput):
            columns.parse(text)
