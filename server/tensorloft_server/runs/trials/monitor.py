"""Watching attempts for webhooks: which have ended, lost their heartbeat, or stalled."""

import time
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.tables import attempts as table
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.runs.trials import attempts, news
from tensorloft_server.runs.trials.attempts import Kind, State
from tensorloft_server.runs.trials.registry import ALL_TRIALS, Trial
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog
from tensorloft_server.storage.schema import now_us
from tensorloft_server.webhooks.events import NEWS_US, announce, covers
from tensorloft_server.webhooks.tables import stalls, watches, webhooks

_POLL_S: Final = 0.5
_AWAY_US: Final = 10 * 10**6  # A longer gap between two polls means that nobody was listening.
_CATCH_UP_S: Final = 60

_row: Final = table.c
_NOW: Final = sa.bindparam("now", type_=sa.BigInteger)
_LISTENED_US: Final = sa.bindparam("listened_us", type_=sa.BigInteger)
_DUE_US: Final = watches.c.due_us
_WATCHED: Final = watches.join(table).join(trials).join(experiments)
_COVERS: Final = covers(experiments.c.workspace_id)
_ENDED: Final = (
    sa.select(_row.trial_id, _row.id, _DUE_US)
    .select_from(_WATCHED)
    .where(_DUE_US.between(_NOW - NEWS_US, _NOW), trials.c.deleted_us.is_(None))
    .where((_row.state != State.RUNNING) | (_DUE_US - _row.heard_us < _LISTENED_US))
    .where(sa.exists().where(_COVERS, webhooks.c.created_us < _DUE_US))
    .order_by(_DUE_US)
)
_other: Final = table.alias().c
_LAST_WRITE: Final = (
    sa.select(sa.func.max(_other.last_write_time))
    .where(_other.trial_id == _row.trial_id)
    .scalar_subquery()
)
_IS_NOTED: Final = (stalls.c.webhook_id == webhooks.c.id) & (stalls.c.attempt_id == _row.id)
_STALL_S: Final = sa.func.coalesce(stalls.c.next_stall_s, webhooks.c.stall_s)
_STALLED: Final[AnySelect] = (
    sa.select(_row.trial_id, _row.id, webhooks.c.id.label("webhook_id"))
    .add_columns(_LAST_WRITE.label("last_write_time"), _STALL_S.label("stall_s"))
    .select_from(_WATCHED.join(webhooks, _COVERS).outerjoin(stalls, _IS_NOTED))
    .where(_DUE_US > _NOW, trials.c.deleted_us.is_(None))
    .where(_row.kind != Kind.MEASURES, _row.trains | _row.last_point_time.is_(None))
    .where(webhooks.c.events.contains("trial.stalled"))
    .where(_row.heard_us / 1e6 > _LAST_WRITE + _STALL_S)
    .where(sa.func.coalesce(stalls.c.last_write_time, 0) < _LAST_WRITE)
    .where((webhooks.c.stall_s * 1e6 < _LISTENED_US) | (_LISTENED_US > _CATCH_UP_S * 10**6))
    .order_by(_row.trains.desc(), _row.id)
)


class Monitor:
    """Announces ends and stalls. Every replica runs one, and a trial's lock keeps them apart.

    Silence counts only while this server could have heard a job. So after a start, or an outage
    of the database, every job has its whole timeout again in which to report.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._listening_since_us = self._polled_us = 0
        self._polling = Periodic("watching heartbeats", _POLL_S, self._poll)

    def start(self) -> None:
        self._polling.start()

    def stop(self) -> None:
        self._polling.stop()

    def _poll(self) -> None:
        now = now_us()
        if now - self._polled_us > _AWAY_US:
            self._listening_since_us = now
        self._polled_us = 0  # If this poll fails, heartbeats are failing too.
        times = {"now": now, "listened_us": now - self._listening_since_us}
        ended: list[AnyRow] = []
        stalled: list[AnyRow] = []
        with self._catalog.read() as connection:
            if connection.scalar(sa.select(webhooks.c.id).limit(1)):
                ended += connection.execute(_ENDED, times)
                stalled += connection.execute(_STALLED, times)
        was_prompt = now_us() - now < _AWAY_US
        for row in ended if was_prompt else ():
            with self._catalog.write() as connection:
                _announce_end(connection, row)
        for row in {(e.trial_id, e.webhook_id): e for e in reversed(stalled)}.values():
            with self._catalog.write() as connection:
                _announce_stall(connection, row)
        self._polled_us = now_us() if was_prompt else 0


def _locked_trial(connection: sa.Connection, trial_id: int) -> Trial | None:
    query = ALL_TRIALS.where(trials.c.id == trial_id).with_for_update(key_share=True, of=trials)
    row = connection.execute(query).first()
    return Trial(*row) if row else None


def _announce_end(connection: sa.Connection, row: AnyRow) -> None:
    if trial := _locked_trial(connection, row.trial_id):
        # A heartbeat, or another replica, may have come first.
        unchanged = watches.update().filter_by(attempt_id=row.id, due_us=row.due_us)
        if connection.execute(unchanged.values(due_us=None)).rowcount:
            news.announce_end(connection, trial, attempts.by_id(connection, [row.id])[row.id])


def _announce_stall(connection: sa.Connection, row: AnyRow) -> None:
    """Announce the stall, and note that for every running attempt, unless it is noted already."""
    trial = _locked_trial(connection, row.trial_id)
    kept = sa.select(webhooks.c.id).filter_by(id=row.webhook_id)
    if not (trial and connection.scalar(kept.with_for_update(read=True, key_share=True))):
        return
    running = sa.select(_row.id).where(_row.trial_id == trial.id, _row.state == State.RUNNING)
    noted = stalls.c.webhook_id == row.webhook_id, stalls.c.attempt_id.in_(running)
    is_known = sa.exists().where(*noted, stalls.c.last_write_time >= row.last_write_time)
    if connection.scalar(sa.select(is_known)) or not (ids := connection.scalars(running).all()):
        return
    note = {"last_write_time": row.last_write_time, "next_stall_s": 2 * row.stall_s}
    connection.execute(stalls.delete().where(*noted))
    connection.execute(
        stalls.insert(), [{**note, "webhook_id": row.webhook_id, "attempt_id": e} for e in ids]
    )
    attempt = attempts.by_id(connection, [row.id])[row.id]
    if not news.end_was_announced(connection, attempt):
        quiet_s = round(time.time() - row.last_write_time)
        span = f"{quiet_s // 60:,} minutes" if quiet_s >= 120 else f"{quiet_s} seconds"
        why = f"It is still running, but has not logged or saved anything for {span}."
        event = news.trial_event(
            trial, attempt, "stalled", attempt.last_step, why=why, details={"quiet_s": quiet_s}
        )
        announce(connection, event, row.webhook_id)
