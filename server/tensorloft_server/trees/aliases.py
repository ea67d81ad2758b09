"""Aliases: movable names for versions, such as `name@production`, and their history."""

import secrets
from dataclasses import dataclass
from urllib.parse import urlencode

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput
from tensorloft._core.refs import Ref, alias_name
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials.registry import ALL_TRIALS, Trial
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.paging import page_by_id
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import versions
from tensorloft_server.trees.tables import alias_changes, aliases, trees
from tensorloft_server.trees.versions import StoredVersion
from tensorloft_server.webhooks.events import Event, announce


@dataclass(frozen=True)
class AliasChange:
    """One move of an alias. `ref` is empty if it was removed."""

    alias: str
    ref: str
    username: str
    changed_us: int


def hold_still(catalog: Catalog, connection: sa.Connection, workspace_id: int) -> None:
    """Keep aliases from changing until the transaction ends, as whatever deletes versions must."""
    catalog.lock(connection, f"aliases {workspace_id}", shared=True)


class Aliases:
    """Sets, removes and lists aliases.

    `expected_number` makes a change conditional: the alias must name that version now, or, with 0,
    none. Otherwise the change raises `Conflict`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def set(
        self,
        caller: Caller,
        ref: str,
        alias: str,
        expected_number: int | None = None,
        request_id: str = "",
    ) -> StoredVersion:
        """Point `alias` at the version `ref`, and return that."""
        workspace_id, wanted = caller.require(Role.EDITOR), Ref.parse(ref)
        key = versions.key_of(
            workspace_id, ref, alias_name(alias), request_id or secrets.token_hex()
        )
        with self._catalog.write() as connection:
            self._catalog.lock(connection, f"aliases {workspace_id}")
            if (done := _ref_set_by(connection, key)) is not None:
                return versions.resolve(connection, workspace_id, Ref.parse(done))
            version = versions.resolve(connection, workspace_id, wanted)
            _check(connection, version, alias, expected_number)
            tree_id = _replace(connection, caller, version, alias, version.ref, key)
            connection.execute(
                aliases.insert().values(tree_id=tree_id, name=alias, version_id=version.id)
            )
            return versions.resolve(connection, workspace_id, Ref(version.name, version.number))

    def remove(
        self, caller: Caller, ref: str, expected_number: int | None = None, request_id: str = ""
    ) -> None:
        """Remove the alias in `ref`, or raise `NotFound`. Its version and history stay."""
        workspace_id, parsed = caller.require(Role.EDITOR), Ref.parse(ref)
        if parsed.alias is None:
            raise InvalidInput(
                f"{ref!r} names no alias; write NAME@ALIAS, as in {parsed.name}@production"
            )
        key = versions.key_of(workspace_id, ref, None, request_id or secrets.token_hex())
        self._catalog.make_room()
        with self._catalog.write() as connection:
            self._catalog.lock(connection, f"aliases {workspace_id}")
            if _ref_set_by(connection, key) is None:
                version = versions.resolve(connection, workspace_id, parsed)
                _check(connection, version, parsed.alias, expected_number)
                _replace(connection, caller, version, parsed.alias, "", key)

    def changes(
        self, caller: Caller, ref: str, page_size: int = 0, page_token: str = ""
    ) -> tuple[list[AliasChange], str]:
        """List the changes to `name@alias`, or to every alias of `name`, oldest first."""
        workspace_id, parsed = caller.require(Role.VIEWER), Ref.parse(ref)
        if parsed.number is not None or parsed.step is not None:
            raise InvalidInput(
                f"{ref!r} is a version, not an alias; pass NAME@ALIAS, or only the tree's name"
            )
        query = sa.select(*alias_changes.c["id", *AliasChange.__match_args__]).join(trees)
        query = query.where(trees.c.workspace_id == workspace_id)
        if parsed.alias:
            query = query.where(alias_changes.c.alias == parsed.alias)
        with self._catalog.read() as connection:
            name = parsed.name
            if not connection.execute(query.where(trees.c.name == name).limit(1)).first():
                name = versions.resolve(connection, workspace_id, parsed).name
            query = query.where(trees.c.name == name)
            rows, token = page_by_id(connection, query, alias_changes.c.id, page_size, page_token)
        return [AliasChange(*row[1:]) for row in rows], token


def _ref_set_by(connection: sa.Connection, request_key: bytes) -> str | None:
    query = sa.select(alias_changes.c.ref).filter_by(request_key=request_key)
    ref: str | None = connection.scalar(query)
    return ref


def _check(
    connection: sa.Connection, version: StoredVersion, alias: str, expected_number: int | None
) -> None:
    current = versions.in_tree(connection, version.workspace_id, Ref(version.name, alias=alias))
    if expected_number not in (None, current.number if current else 0):
        expected = f"version {expected_number}" if expected_number else "none"
        raise Conflict(
            f"{version.name}@{alias} points to {current.ref if current else 'no version'}, but "
            f"{expected} was expected; check where the alias points before you try again"
        )


def _replace(
    connection: sa.Connection,
    caller: Caller,
    version: StoredVersion,
    alias: str,
    ref: str,
    request_key: bytes,
) -> int:
    """Remove the alias from the version's tree, record where it goes, and return the tree's id."""
    tree = sa.select(trees.c.id).filter_by(workspace_id=version.workspace_id, name=version.name)
    tree_id: int = connection.execute(tree).scalar_one()
    before = versions.in_tree(connection, version.workspace_id, Ref(version.name, alias=alias))
    connection.execute(aliases.delete().filter_by(tree_id=tree_id, name=alias))
    change = vars(AliasChange(alias, ref, caller.username, now_us()))
    connection.execute(
        alias_changes.insert(), {**change, "tree_id": tree_id, "request_key": request_key}
    )
    record(
        connection,
        caller,
        "alias.set" if ref else "alias.remove",
        f"{version.name}@{alias}",
        workspace_id=version.workspace_id,
        details={"to": ref or None, "from": before.ref if before else None},
    )
    if not (before and before.ref == ref):
        announce(connection, _moved(connection, caller, version, alias, ref, before))
    return tree_id


def _moved(
    connection: sa.Connection,
    caller: Caller,
    version: StoredVersion,
    alias: str,
    ref: str,
    before: StoredVersion | None,
) -> Event:
    name = f"{version.name}@{alias}"
    if not ref:
        text = f"{caller.username} removed the alias {name} from version {version.number}."
    else:
        step = "" if version.step is None else f" (step {version.step:,})"
        was = f" The alias was at version {before.number}." if before else ""
        text = f"{caller.username} pointed {name} at version {version.number}{step}.{was}"
    row = connection.execute(ALL_TRIALS.where(trials.c.id == version.trial_id)).first()
    trial = Trial(*row) if row else None
    return Event(
        "alias.moved",
        version.workspace_id,
        text,
        f"tensors?{urlencode({'ref': version.ref})}",
        trial.experiment_name if trial else None,
        trial.name if trial else None,
        details={
            "tree": version.name,
            "alias": alias,
            "ref": ref or None,
            "previous_ref": before.ref if before else None,
            "step": version.step,
            "user": caller.username,
        },
    )
