"""Queries for what workspaces hold, in use or in the trash, and the bytes that this takes.

A `workspace_id` of None means every workspace, and takes as many queries as one workspace does.
Sizes are returned by workspace id.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

import sqlalchemy as sa

from tensorloft_server.contents.tables import (
    ENCODING_HOLDS,
    STORED_BYTES,
    WITH_ENCODINGS,
    blobs,
    contents,
    encodings,
)
from tensorloft_server.runs.embeddings import embedding_parts, embeddings
from tensorloft_server.runs.record_tables import attempt_output, attempt_samples
from tensorloft_server.runs.tables import attempts, experiments, items, series, tiles, trials
from tensorloft_server.runs.trash import ANY_TRIALS
from tensorloft_server.storage.catalog import AnyRow, AnySelect
from tensorloft_server.trees.tables import manifests, trees, version_contents, versions

WORKSPACE_OF_TRIAL: Final = ANY_TRIALS.selected_columns.workspace_id
_IS_ITS_EXPERIMENT: Final = sa.or_(
    trials.c.experiment_id == experiments.c.id, trials.c.former_experiment_id == experiments.c.id
)


class Holdings:
    """The versions and trials of one workspace or of all: those in use, or those in the trash."""

    def __init__(self, workspace_id: int | None, *, deleted_after_us: int | None = None) -> None:
        """Without `deleted_after_us`, take those in use. With 0, take all of the trash."""

        def is_meant(table: sa.Table) -> sa.ColumnElement[bool]:
            deleted_us = table.c.deleted_us
            return (
                deleted_us.is_(None) if deleted_after_us is None else deleted_us > deleted_after_us
            )

        self._workspace_id = workspace_id
        self.versions = (
            sa.select(versions.c.id)
            .join(trees)
            .where(is_in(trees.c.workspace_id, workspace_id), is_meant(versions))
        )
        self.trials = _trials_in(workspace_id).where(is_meant(trials))
        self.pieces = self.versions.join(version_contents).with_only_columns(
            version_contents.c.content_id
        )
        self.manifests = self.versions.join(manifests).with_only_columns(
            sa.func.length(manifests.c.data)
        )
        its_series = self.trials.join(series, series.c.trial_id == trials.c.id)
        its_tiles = self.trials.join(tiles, tiles.c.trial_id == trials.c.id)
        its_items = its_series.join(items, items.c.series_id == series.c.id)
        its_parts = self.trials.join(embeddings, embeddings.c.trial_id == trials.c.id).join(
            embedding_parts, embedding_parts.c.embedding_id == embeddings.c.id
        )
        self.media = [
            rows.with_only_columns(table.c.content_id).where(table.c.content_id.is_not(None))
            for rows, table in ((its_items, items), (its_parts, embedding_parts))
        ]
        """A query for each table in which trials refer to contents."""
        its_attempts = self.trials.join(attempts, attempts.c.trial_id == trials.c.id)
        self.series = [
            its_series.with_only_columns(series.c.stored_bytes),
            its_tiles.with_only_columns(
                sa.func.length(tiles.c.outline) + sa.func.length(tiles.c.data)
            ),
            its_parts.with_only_columns(sa.func.length(embedding_parts.c.data)),
            *(
                its_attempts.join(table, table.c.attempt_id == attempts.c.id).with_only_columns(
                    sa.func.length(table.c.data)
                )
                for table in (attempt_output, attempt_samples)
            ),
        ]
        """A query for each table in which trials take room, with the bytes of each row."""

    def catalog_bytes(self, connection: sa.Connection) -> Counter[int]:
        found = _totals(connection, self.manifests, trees.c.workspace_id, self._workspace_id)
        for query in self.series:
            found += _totals(connection, query, WORKSPACE_OF_TRIAL, self._workspace_id)
        return found

    def content_bytes(
        self, connection: sa.Connection, ids: AnySelect, *, plain: bool = False
    ) -> Counter[int]:
        """Return what some of these contents take as they are stored, or would take if `plain`.

        `ids` is one query, as PostgreSQL takes quadratic time over a long IN under an OR or a NOT.
        """
        stored = sa.select(STORED_BYTES).select_from(WITH_ENCODINGS)
        query = (sa.select(contents.c.size_bytes) if plain else stored).where(
            contents.c.id.in_(ids)
        )
        # A workspace refers only to its own contents.
        return _totals(connection, query, contents.c.workspace_id, self._workspace_id)

    def content_ids(self, *, media: bool = True) -> AnySelect:
        """Return the contents that are used here, or that a patch here rests on, with repeats."""
        used = [self.pieces, *self.media] if media else [self.pieces]
        bases = sa.select(encodings.c.base_id).join_from(encodings, contents, ENCODING_HOLDS)
        bases = bases.where(
            contents.c.id.in_(sa.union_all(*used)), encodings.c.base_id.is_not(None)
        )
        return sa.select(sa.union_all(*used, bases).subquery())


def is_in(column: sa.ColumnElement[Any], workspace_id: int | None) -> sa.ColumnElement[bool]:
    """Choose rows by their workspace. An experiment that is being removed for good is in none."""
    return column.is_not(None) if workspace_id is None else column == workspace_id


def total(connection: sa.Connection, query: AnySelect) -> int:
    """Return the sum of a query's one column."""
    column: sa.ColumnElement[Any] = query.selected_columns[0]
    return int(connection.scalar(query.with_only_columns(sa.func.sum(column))) or 0)


def totals_by(
    connection: sa.Connection, query: AnySelect, *keys: sa.ColumnElement[Any]
) -> Iterator[AnyRow]:
    """Yield each combination of `keys`, followed by its sum of a query's one column."""
    # Without the OFFSET, SQLite merges the two queries, and sorts whole blobs to sum their lengths.
    rows = query.add_columns(*(each.label(None) for each in keys)).offset(0).subquery()
    figure, *groups = rows.c
    summed = sa.cast(sa.func.sum(figure), sa.BigInteger)
    yield from connection.execute(sa.select(*groups, summed).group_by(*groups))


def blob_bytes(connection: sa.Connection, workspace_id: int | None) -> Counter[int]:
    query = sa.select(blobs.c.size_bytes).where(is_in(blobs.c.workspace_id, workspace_id))
    return _totals(connection, query, blobs.c.workspace_id, workspace_id)


def trash_bytes(
    connection: sa.Connection, workspace_id: int | None, after_us: int = 0
) -> tuple[Counter[int], Counter[int]]:
    """Return what only the trash, or its part since `after_us`, holds: in blobs and catalog."""
    live, deleted = Holdings(workspace_id), Holdings(workspace_id, deleted_after_us=after_us)
    only_there = sa.select(deleted.content_ids().except_(live.content_ids()).subquery())
    return deleted.content_bytes(connection, only_there), deleted.catalog_bytes(connection)


def _trials_in(workspace_id: int | None) -> AnySelect:
    query = ANY_TRIALS.with_only_columns(trials.c.id)
    if workspace_id is None:
        return query.where(WORKSPACE_OF_TRIAL.is_not(None))
    # No index serves the COALESCEs of `ANY_TRIALS`, so alone they would read every workspace.
    homes = experiments.c.workspace_id, experiments.c.former_workspace_id
    return query.where(sa.or_(*(each == workspace_id for each in homes)), _IS_ITS_EXPERIMENT)


def _totals(
    connection: sa.Connection,
    query: AnySelect,
    workspace_of_row: sa.ColumnElement[Any],
    workspace_id: int | None,
) -> Counter[int]:
    if workspace_id is not None:  # A save waits for this, and grouping would sort the rows.
        return Counter({workspace_id: total(connection, query)})
    return Counter({row[0]: row[1] for row in totals_by(connection, query, workspace_of_row)})
