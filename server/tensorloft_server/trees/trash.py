"""Versions in the trash: putting them there, restoring them, and removing them for good."""

import secrets
import threading
from collections.abc import Sequence, Set
from typing import Final

import sqlalchemy as sa

from tensorloft._core.batches import size_batches
from tensorloft._core.refs import Ref
from tensorloft_server.access.audit import record
from tensorloft_server.access.tables import users
from tensorloft_server.contents.leases import Leases
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.tables import former_refs, trees, versions
from tensorloft_server.trees.versions import StoredVersion, remember_for_ranks

_LEAVES_AT_ONCE: Final = 20_000

VERSIONS: Final = (
    sa.select(
        versions.c.id,
        trees.c.workspace_id,
        trees.c.name.concat("@").concat(sa.cast(versions.c.number, sa.Text)).label("name"),
        *versions.c["deleted_us", "deleted_by"],
    )
    .join_from(versions, trees)
    .where(versions.c.deleted_us.is_not(None))
)
"""Those that can be restored."""


def discard(
    connection: sa.Connection, username: str, found: Sequence[StoredVersion], permanent: bool
) -> int:
    """Move versions to the trash, with an audit entry for each, and return how many went.

    `permanent` removes instead those that the user saved. Nobody does that to another's work.
    """
    if not found:
        return 0
    user_id = connection.scalar(sa.select(users.c.id).filter_by(name=username))
    count, now = 0, now_us()
    for version in found:
        row = versions.c.id == version.id, versions.c.deleted_us.is_(None)
        remember_for_ranks(connection, version)
        if skips_trash := permanent and version.created_by == username:
            done = connection.execute(versions.delete().where(*row))
        else:
            # With another key, a save under the same id makes a new version.
            mark = {"deleted_us": now, "deleted_by": username, "request_key": secrets.token_bytes()}
            done = connection.execute(versions.update().where(*row).values(mark))
        if done.rowcount:
            count += 1
            record(
                connection,
                user_id,
                "version.delete",
                version.ref,
                workspace_id=version.workspace_id,
                details={"saved_by": version.created_by or None, "permanent": skips_trash or None},
            )
    return count


def named(connection: sa.Connection, workspace_id: int, ref: Ref) -> list[int]:
    """Return the id of `name@N`, or those of a tree's last deletion, by present or former refs."""
    if ref.alias:
        return []
    tree = sa.select(trees.c.id).filter_by(workspace_id=workspace_id, name=ref.name)
    place = {"tree_id": connection.scalar(tree), **({"number": ref.number} if ref.number else {})}
    moved = sa.select(former_refs.c.version_id).filter_by(**place)
    deleted = sa.select(versions.c.id, versions.c.deleted_us).where(
        versions.c.deleted_us.is_not(None)
    )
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
    return any(row.id in version_ids for row in rows) and all(row.deleted_us for row in rows)


def restore(connection: sa.Connection, version_id: int) -> bool:
    """Put a version back, and say whether it was still in the trash."""
    row = versions.c.id == version_id, versions.c.deleted_us.is_not(None)
    back = versions.update().where(*row).values(deleted_us=None, deleted_by=None)
    return bool(connection.execute(back).rowcount)


def remove(catalog: Catalog, leases: Leases, until_us: int, stopping: threading.Event) -> None:
    """Remove for good, in short transactions, the versions that were deleted until then."""
    is_due = versions.c.deleted_us <= until_us
    with catalog.read() as connection:
        rows = connection.execute(sa.select(*versions.c["id", "leaf_count"]).where(is_due)).all()
    weights = [row.leaf_count + 100 for row in rows]
    for ids in size_batches([row.id for row in rows], weights, _LEAVES_AT_ONCE):
        if stopping.is_set():
            return
        with leases.transaction() as connection:
            connection.execute(versions.delete().where(versions.c.id.in_(ids), is_due))
