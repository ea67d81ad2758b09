"""Versions in the trash: putting them there, restoring them, and removing them for good."""

import threading
from collections.abc import Sequence, Set
from typing import Final

import sqlalchemy as sa

from tensorloft._core.refs import Ref
from tensorloft_server.access.audit import record_each
from tensorloft_server.access.tables import users
from tensorloft_server.contents.leases import Leases
from tensorloft_server.runs.tables import trials
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import aliases
from tensorloft_server.trees import versions as version_rows
from tensorloft_server.trees.tables import aliases as alias_rows
from tensorloft_server.trees.tables import former_refs, trees, version_contents, versions
from tensorloft_server.trees.versions import GIVEN_UP_US, IS_IN_TRASH, IS_LIVE, StoredVersion

_VERSIONS_AT_ONCE: Final = 200

VERSIONS: Final = (
    sa.select(
        versions.c.id,
        trees.c.workspace_id,
        trees.c.name.concat("@").concat(sa.cast(versions.c.number, sa.Text)).label("name"),
        *versions.c["deleted_us", "deleted_by"],
    )
    .join_from(versions, trees)
    .where(IS_IN_TRASH)
)
"""Those that can be restored."""
WITH_ITS_TRIAL: Final = sa.and_(
    trials.c.id == versions.c.former_trial_id, trials.c.deleted_us == versions.c.deleted_us
)
"""Joins a checkpoint to the trial that it was deleted with, which has the same time of deletion."""


def discard(
    connection: sa.Connection, username: str, found: Sequence[StoredVersion], permanent: bool
) -> int:
    """Move versions to the trash, with an audit entry for each, and return how many went.

    `permanent` removes instead those that the user saved. Nobody does that to another's work.
    """
    if not found:
        return 0
    user_id = connection.scalar(sa.select(users.c.id).filter_by(name=username))
    live = sa.select(versions.c.id).where(IS_LIVE).order_by(versions.c.id).with_for_update()
    live_ids = {
        each
        for ids in batches(sorted(each.id for each in found))
        for each in connection.scalars(live.where(versions.c.id.in_(ids)))
    }
    found = [each for each in found if each.id in live_ids]
    own = {each.id for each in found if permanent and each.created_by == username}
    version_rows.remember_for_ranks(connection, found)
    version_rows.remove(connection, sorted(own))
    version_rows.mark_deleted(connection, sorted(live_ids - own), now_us(), username)
    entries = (
        (
            e.ref,
            e.workspace_id,
            {"saved_by": e.created_by or None, "permanent": e.id in own or None},
        )
        for e in found
    )
    record_each(connection, user_id, "version.delete", entries)
    return len(found)


def discard_checkpoints(
    catalog: Catalog, workspace_id: int, username: str, which: sa.ColumnElement[bool]
) -> None:
    """Send the checkpoints of trials in the trash after them, but for those with an alias.

    The transactions are short. If they are cut off, the rest stay plain versions until a retry.
    """
    theirs = (
        version_rows.ALL_VERSIONS.join(trials, trials.c.id == versions.c.former_trial_id)
        .where(trials.c.deleted_us.is_not(None))
        .where(~sa.exists().where(alias_rows.c.version_id == versions.c.id))
    )
    with catalog.read() as connection:
        wanted = theirs.where(which, trees.c.workspace_id == workspace_id)
        ids = sorted(connection.scalars(wanted.with_only_columns(versions.c.id)))
    for start in range(0, len(ids), _VERSIONS_AT_ONCE):
        some = theirs.where(versions.c.id.in_(ids[start : start + _VERSIONS_AT_ONCE]))
        with catalog.write() as connection:
            catalog.lock(connection, "trash")
            aliases.hold_still(catalog, connection, workspace_id)
            rows = connection.execute(some.add_columns(trials.c.deleted_us)).all()
            version_rows.remember_for_ranks(connection, [StoredVersion(*r[:-1]) for r in rows])
            for deleted_us in {row.deleted_us for row in rows}:
                due = [row.id for row in rows if row.deleted_us == deleted_us]
                version_rows.mark_deleted(connection, due, deleted_us, username)


def count_checkpoints(
    connection: sa.Connection, which: sa.ColumnElement[bool]
) -> tuple[int, int | None]:
    """Return how many checkpoints were deleted with these trials, and their size if any were."""
    figures = sa.select(sa.func.count(), sa.func.sum(versions.c.size_bytes))
    query = figures.join_from(trials, versions, WITH_ITS_TRIAL).where(which)
    count, size_bytes = connection.execute(query).one()
    return count, int(size_bytes) if count else None


def restore_checkpoints(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Put back the checkpoints that were deleted with these trials, before the trials return."""
    theirs = sa.select(versions.c.id).join(trials, WITH_ITS_TRIAL).where(which).correlate(None)
    back = versions.update().where(versions.c.id.in_(theirs))
    connection.execute(back.values(deleted_us=None, deleted_by=None))


def named(connection: sa.Connection, workspace_id: int, ref: Ref) -> list[int]:
    """Return the id of `name@N`, or those of a tree's last deletion, by present or former refs."""
    if ref.alias:
        return []
    tree = sa.select(trees.c.id).filter_by(workspace_id=workspace_id, name=ref.name)
    place = {"tree_id": connection.scalar(tree), **({"number": ref.number} if ref.number else {})}
    moved = sa.select(former_refs.c.version_id).filter_by(**place)
    deleted = sa.select(versions.c.id, versions.c.deleted_us).where(IS_IN_TRASH)
    if ref.created_us is not None:
        deleted = deleted.where(versions.c.created_us == ref.created_us)
    if ref.step is not None:
        deleted = deleted.where(versions.c.step == ref.step)
    rows = (
        connection.execute(deleted.filter_by(**place)).all()
        or connection.execute(deleted.where(versions.c.id.in_(moved))).all()
    )
    last_us = max((row.deleted_us for row in rows), default=0)
    return sorted(row.id for row in rows if row.deleted_us == last_us)


def were_its_last(connection: sa.Connection, trial_id: int, version_ids: Set[int]) -> bool:
    """Say whether a trial in the trash has checkpoints among these, and none outside the trash."""
    its_own = sa.select(*versions.c["id", "deleted_us"]).filter_by(former_trial_id=trial_id)
    rows = connection.execute(its_own).all()
    return any(row.id in version_ids for row in rows) and all(
        row.deleted_us is not None for row in rows
    )


def restore(connection: sa.Connection, version_id: int) -> bool:
    """Put a version back, and say whether it was still in the trash."""
    row = versions.c.id == version_id, IS_IN_TRASH
    back = versions.update().where(*row).values(deleted_us=None, deleted_by=None)
    return bool(connection.execute(back).rowcount)


def give_up(connection: sa.Connection, until_us: int, workspace_id: int | None) -> None:
    """End the chance to restore what was deleted until then, in one workspace or in all."""
    due = versions.update().where(IS_IN_TRASH, versions.c.deleted_us <= until_us)
    if workspace_id is not None:
        its_trees = sa.select(trees.c.id).filter_by(workspace_id=workspace_id)
        due = due.where(versions.c.tree_id.in_(its_trees))
    connection.execute(due.values(deleted_us=GIVEN_UP_US))


def remove_given_up(catalog: Catalog, leases: Leases, stopping: threading.Event) -> None:
    """Delete the rows in short transactions, however many pieces a version has."""
    with catalog.read() as connection:
        found = connection.scalars(sa.select(versions.c.id).filter_by(deleted_us=GIVEN_UP_US))
        ids = sorted(found)
    link = version_contents.c
    while ids and not stopping.is_set():
        some = ids[:_VERSIONS_AT_ONCE]
        links = sa.select(*link).where(link.version_id.in_(some)).order_by(*link)
        with leases.transaction() as connection:
            end = connection.execute(links.offset(version_rows.LINKS_AT_ONCE).limit(1)).first()
            whole = [each for each in some if not end or each < end.version_id]
            connection.execute(versions.delete().where(versions.c.id.in_(whole)))
            if end:
                part = link.version_id == end.version_id, link.content_id < end.content_id
                connection.execute(version_contents.delete().where(*part))
        ids = ids[len(whole) :]
