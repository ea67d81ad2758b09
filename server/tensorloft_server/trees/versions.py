"""The rows of versions: finding, listing, adding and removing them. Access is checked above."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, Final

import sqlalchemy as sa
from blake3 import blake3

from tensorloft._core.errors import AlreadyExists, Conflict, InvalidInput, NotFound
from tensorloft._core.limits import METADATA_BYTES
from tensorloft._core.metric_names import mode_of
from tensorloft._core.refs import Ref, tree_name
from tensorloft._values.blocks import View
from tensorloft_server.contents.pieces import select_by_digest
from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.tables import attempts
from tensorloft_server.runs.trials.attempts import check_time
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.runs.trials.registry import trial_of_tree
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import AnySelect, Catalog, batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.tables import (
    aliases,
    expired_saves,
    former_refs,
    manifests,
    trees,
    version_contents,
    versions,
)

FINGERPRINT_BYTES: Final = 16
LINKS_AT_ONCE: Final = 10_000
"""The most rows of `version_contents` that one transaction deletes."""
GIVEN_UP_US: Final = 0
"""The `deleted_us` of a version that is gone for good, and whose rows are still to be deleted."""
_SOUND_CONTENTS: Final = sa.select(*contents.c["id", "digest", "size_bytes"]).where(
    ~contents.c.damaged
)
_EXPIRED: Final = sa.select(expired_saves).where(expired_saves.c.request_key == sa.bindparam("key"))


@dataclass(frozen=True)
class StoredVersion:
    """A row of `versions`, with its tree, its aliases and its attempt's key."""

    id: int
    workspace_id: int
    name: str
    number: int
    step: int | None
    trial_id: int | None
    size_bytes: int
    sent_bytes: int
    leaf_count: int
    created_us: int
    metadata_json: str
    manifest_digest: bytes
    attempt_id: int | None
    attempt_key: str | None
    save_time: float | None
    created_by: str
    metrics_json: str
    inputs_json: str
    alias_names: str | None
    evaluated_json: str = "{}"

    @property
    def metrics(self) -> dict[str, float]:
        return self.evaluated_metrics | self.given_metrics

    @cached_property
    def given_metrics(self) -> dict[str, float]:
        """The scores that it was saved with, or was given by name later."""
        return dict(json.loads(self.metrics_json))

    @cached_property
    def evaluated_metrics(self) -> dict[str, float]:
        return dict(json.loads(self.evaluated_json))

    @property
    def inputs(self) -> list[str]:
        return list(json.loads(self.inputs_json))

    @property
    def aliases(self) -> list[str]:
        return sorted((self.alias_names or "").split())

    @property
    def saved_at(self) -> float:
        return self.save_time or self.created_us / 1e6

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.number}"


@dataclass(frozen=True)
class Metric:
    """What versions are ranked by."""

    tag: str
    maximize: bool
    by_name: bool = False
    """Nobody chose the direction, and `maximize` only follows the tag's name."""

    @property
    def has_direction(self) -> bool:
        return not self.by_name or mode_of(self.tag) is not None


@dataclass(frozen=True)
class Retention:
    """Which versions to keep, beside those that are always kept."""

    keep_last: int
    keep_best: int
    metric: Metric


@dataclass(frozen=True)
class NewVersion:
    """What a saver says of a version. An empty name, with a trial, means that trial's tree."""

    workspace_id: int
    name: str
    step: int | None = None
    metadata_json: str = ""
    trial_id: int | None = None
    attempt_id: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    retention: Retention | None = None
    save_time: float = 0
    created_by: str = ""
    inputs: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.name or self.trial_id is None:
            object.__setattr__(self, "name", tree_name(self.name))
        check_time(self.save_time, "save_time")
        METADATA_BYTES.check(len(json.dumps(self.metrics)), "the dict of metrics")
        METADATA_BYTES.check(len(json.dumps(self.inputs)), "the list of inputs")
        METADATA_BYTES.check(len(self.metadata_json.encode()), "the metadata")
        try:
            is_object = isinstance(json.loads(self.metadata_json or "{}"), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise InvalidInput('the metadata is not a JSON object; write it as {"key": "value"}')

    def fingerprint(self, manifest_digest: bytes) -> bytes:
        said = key_of(self.name, self.step, self.metadata_json, self.trial_id)
        return blake3(said + manifest_digest).digest(FINGERPRINT_BYTES)


@dataclass(frozen=True)
class CheckedManifest:
    """A manifest that is known to be valid, as its row will have it, and what it adds up to."""

    data: bytes
    digest: bytes
    """Of the whole manifest, serialised canonically."""
    piece_sizes: Mapping[bytes, int]
    """Of every content that it uses, by digest."""
    values: Sequence[View]
    """Those contents that came inside it, and that must be stored before it is."""
    size_bytes: int
    leaf_count: int


def key_of(*parts: str | int | None) -> bytes:
    """Return a short key that stands for `parts`, whatever text they hold."""
    return blake3(json.dumps(parts).encode()).digest(16)


_HELD: Final = aliases.alias("held")
_OTHER_COLUMNS: Final[Mapping[str, Any]] = {
    "workspace_id": trees.c.workspace_id,
    "name": trees.c.name,
    "attempt_key": sa.select(attempts.c.key)
    .where(attempts.c.id == versions.c.attempt_id)
    .scalar_subquery(),
    "alias_names": sa.select(sa.func.aggregate_strings(_HELD.c.name, " "))
    .where(_HELD.c.version_id == versions.c.id)
    .scalar_subquery(),
}
STORED_VERSIONS: Final = sa.select(
    *(
        _OTHER_COLUMNS[name] if name in _OTHER_COLUMNS else versions.c[name]
        for name in StoredVersion.__dataclass_fields__
    )
).join_from(versions, trees)
"""With those in the trash, and those that are given up."""
IS_IN_TRASH: Final = versions.c.deleted_us > GIVEN_UP_US
IS_LIVE: Final = versions.c.deleted_us.is_(None)
ALL_VERSIONS: Final = STORED_VERSIONS.where(IS_LIVE)
_OF_TREE: Final = ALL_VERSIONS.where(
    trees.c.workspace_id == sa.bindparam("workspace"), trees.c.name == sa.bindparam("tree")
)
_NEWEST: Final = _OF_TREE.order_by(versions.c.number.desc()).limit(1)
_WITH_NUMBER: Final = _OF_TREE.where(versions.c.number == sa.bindparam("number"))
_WITH_ALIAS: Final = _OF_TREE.join(aliases, aliases.c.version_id == versions.c.id).where(
    aliases.c.tree_id == trees.c.id, aliases.c.name == sa.bindparam("alias")
)
_MADE_BY: Final = ALL_VERSIONS.add_columns(versions.c.fingerprints).where(
    versions.c.request_key == sa.bindparam("key")
)


def select(connection: sa.Connection, query: AnySelect) -> list[StoredVersion]:
    """Run a query that was built from `ALL_VERSIONS`."""
    return [StoredVersion(*row) for row in connection.execute(query)]


def named(workspace_id: int, name: str) -> AnySelect:
    return ALL_VERSIONS.where(trees.c.workspace_id == workspace_id, trees.c.name == name)


def of_trial(connection: sa.Connection, trial_id: int) -> list[StoredVersion]:
    query = ALL_VERSIONS.where(versions.c.trial_id == trial_id)
    return select(connection, query.order_by(versions.c.id))


def resolve(connection: sa.Connection, workspace_id: int, ref: Ref) -> StoredVersion:
    """Return the version that `ref` names, or named before it moved, or raise `NotFound`."""
    if ref.step is not None:
        return _at_step(connection, resolve(connection, workspace_id, Ref(ref.name)), ref.step)
    if found := in_tree(connection, workspace_id, ref) or _moved(connection, workspace_id, ref):
        if ref.created_us in (None, found.created_us):
            return found
        raise NotFound(
            f"the version that was {ref} no longer exists, because the store has been restored "
            "from an earlier backup; a different version now has that number"
        )
    if _is_in_trash(connection, workspace_id, ref):
        raise NotFound(f"{ref} is in the trash; `tensorloft trash restore {ref}` brings it back")
    if not (newest := in_tree(connection, workspace_id, Ref(ref.name))):
        raise NotFound(
            f"this workspace has no tree named {ref.name!r}; `tensorloft ls` lists the trees"
        )
    lacks = f"alias {ref.alias!r}" if ref.alias else f"version {ref.number}"
    raise NotFound(f"the tree {ref.name!r} has no {lacks}; its newest version is {newest.ref}")


def _at_step(connection: sa.Connection, newest: StoredVersion, step: int) -> StoredVersion:
    """Return a tree's newest version at a step. Of a trial's, the abandoned ones do not count."""
    every = select(connection, named(newest.workspace_id, newest.name).order_by(versions.c.number))
    shown = every
    if trial := trial_of_tree(connection, newest.workspace_id, newest.name):
        shown = Line(connection, trial.id).on_line([e for e in every if e.trial_id == trial.id])
    if found := [each for each in shown if each.step == step]:
        return found[-1]
    if found := [each for each in every if each.step == step]:
        raise NotFound(
            f"the checkpoint of {newest.name!r} at step {step} has been abandoned; to read it "
            f"anyway, ask for {found[-1].ref}"
        )
    steps = {each.step for each in shown if each.step is not None}
    nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:4])
    has = (
        f"the nearest steps are {', '.join(map(str, nearest))}"
        if nearest
        else "none of its versions has a step"
    )
    raise NotFound(f"the tree {newest.name!r} has no version at step {step}; {has}")


def _is_in_trash(connection: sa.Connection, workspace_id: int, ref: Ref) -> bool:
    tree_id = sa.select(trees.c.id).filter_by(workspace_id=workspace_id, name=ref.name)
    is_meant = versions.c.tree_id == tree_id.scalar_subquery()
    if ref.number:
        moved = sa.select(former_refs.c.version_id).where(
            former_refs.c.tree_id == tree_id.scalar_subquery(), former_refs.c.number == ref.number
        )
        is_meant = is_meant & (versions.c.number == ref.number) | versions.c.id.in_(moved)
    query = sa.select(versions.c.id).where(is_meant, IS_IN_TRASH)
    return not ref.alias and connection.scalar(query.limit(1)) is not None


def in_tree(connection: sa.Connection, workspace_id: int, ref: Ref) -> StoredVersion | None:
    """Return the version that `ref` names now, if any. A ref by step needs `resolve`."""
    query = _WITH_ALIAS if ref.alias else _WITH_NUMBER if ref.number else _NEWEST
    which = {"workspace": workspace_id, "tree": ref.name, "alias": ref.alias, "number": ref.number}
    row = connection.execute(query, which).first()
    return StoredVersion(*row) if row else None


def _moved(connection: sa.Connection, workspace_id: int, ref: Ref) -> StoredVersion | None:
    old = trees.alias("old_tree")
    query = (
        ALL_VERSIONS.join(former_refs, former_refs.c.version_id == versions.c.id)
        .join(old, old.c.id == former_refs.c.tree_id)
        .where(old.c.workspace_id == workspace_id, old.c.name == ref.name)
    )
    if ref.number:
        query = query.where(former_refs.c.number == ref.number)
    elif not ref.alias and trial_of_tree(connection, workspace_id, ref.name):
        return None  # The name is a new trial's, which has saved nothing yet.
    for found in select(connection, query.order_by(former_refs.c.number.desc()).limit(1)):
        now = Ref(found.name, alias=ref.alias)
        return found if ref.number else in_tree(connection, workspace_id, now)
    return None


def check_exists(connection: sa.Connection, version: StoredVersion) -> None:
    query = sa.select(versions.c.id).where(versions.c.id == version.id, IS_LIVE | IS_IN_TRASH)
    if not connection.scalar(query):
        raise NotFound(f"{version.ref} has been deleted")


def made_by(
    connection: sa.Connection, request_key: bytes, fingerprint: bytes | None, rank: int = 0
) -> StoredVersion | None:
    """Return the version that an earlier try of this request made, if one did."""
    row = connection.execute(_MADE_BY, {"key": request_key}).first()
    if row is not None:
        version = StoredVersion(*row[:-1])
    elif row := connection.execute(_EXPIRED, {"key": request_key}).first():
        version = StoredVersion(**json.loads(row.version_json), manifest_digest=b"")
    else:
        return None
    if fingerprint and not row.fingerprints.startswith(fingerprint, rank * FINGERPRINT_BYTES):
        raise AlreadyExists(
            f"this request id or save id was already used to save {version.ref} with different "
            "values; use a new id for each save"
        )
    return version


def with_manifest(
    connection: sa.Connection, new: NewVersion, manifest: CheckedManifest
) -> StoredVersion | None:
    same = named(new.workspace_id, new.name).where(versions.c.manifest_digest == manifest.digest)
    return next(iter(select(connection, same.order_by(versions.c.number.desc()).limit(1))), None)


def insert(
    catalog: Catalog,
    connection: sa.Connection,
    new: NewVersion,
    manifest: CheckedManifest,
    **row: Any,
) -> StoredVersion:
    """Add a version, with `request_key`, `fingerprints` and `sent_bytes` in `row`."""
    content_ids = _stored_ids(connection, new.workspace_id, manifest.piece_sizes)
    tree_id, number = take_numbers(catalog, connection, new.workspace_id, new.name, 1)
    version_id = connection.execute(
        versions.insert().returning(versions.c.id),
        {
            "tree_id": tree_id,
            "number": number,
            "step": new.step,
            "trial_id": new.trial_id,
            "size_bytes": manifest.size_bytes,
            "leaf_count": manifest.leaf_count,
            "metadata_json": new.metadata_json,
            "created_us": now_us(),
            "manifest_digest": manifest.digest,
            "attempt_id": new.attempt_id,
            "save_time": new.save_time or None,
            "created_by": new.created_by,
            "metrics_json": json.dumps(new.metrics),
            "inputs_json": json.dumps(new.inputs),
            "had_trial": new.trial_id is not None,
            **row,
        },
    ).scalar_one()
    connection.execute(manifests.insert(), {"version_id": version_id, "data": manifest.data})
    links = {"version_id": [version_id] * len(content_ids), "content_id": content_ids}
    bulk.insert(connection, version_contents, links)
    return select(connection, ALL_VERSIONS.where(versions.c.id == version_id))[0]


def take_numbers(
    catalog: Catalog, connection: sa.Connection, workspace_id: int, name: str, count: int
) -> tuple[int, int]:
    """Use up `count` numbers of a tree, made if it is new, and return its id and last number."""
    row = {"workspace_id": workspace_id, "name": name, "last_number": count}
    tree_id, last_number = connection.execute(_taking_numbers(catalog), row).one()
    return tree_id, last_number


@lru_cache(maxsize=1)
def _taking_numbers(catalog: Catalog) -> sa.Executable:
    insert = catalog.insert(trees)
    return insert.on_conflict_do_update(
        index_elements=["workspace_id", "name"],
        set_={"last_number": trees.c.last_number + insert.excluded.last_number},
    ).returning(trees.c.id, trees.c.last_number)


def expire(connection: sa.Connection, expired: Sequence[StoredVersion]) -> None:
    """Remove versions for retention, and remember which requests made them."""
    _remember(connection, expired, lambda key: key)
    remove(connection, [each.id for each in expired])


def remember_for_ranks(connection: sa.Connection, found: Sequence[StoredVersion]) -> None:
    """Call before deleting versions, as some of the ranks that saved one may still be waiting."""
    has_ranks = sa.func.length(versions.c.fingerprints) > FINGERPRINT_BYTES
    _remember(connection, found, deleted_key, has_ranks)


def deleted_key(request_key: bytes) -> bytes:
    """Return what a deleted version is remembered by. Its own key is free for another save."""
    return key_of("deleted", request_key.hex())


def _remember(
    connection: sa.Connection,
    found: Sequence[StoredVersion],
    key_for: Callable[[bytes], bytes],
    *which: sa.ColumnElement[bool],
) -> None:
    names = [each.name for each in fields(StoredVersion) if each.name != "manifest_digest"]
    by_id, row = {each.id: each for each in found}, versions.c
    query = sa.select(*row["id", "request_key", "fingerprints"]).where(IS_LIVE, *which)
    remembered = [
        {
            "request_key": key_for(key),
            "fingerprints": fingerprints,
            "created_us": now_us(),
            "version_json": json.dumps({name: getattr(by_id[version_id], name) for name in names}),
        }
        for ids in batches(sorted(by_id))
        for version_id, key, fingerprints in connection.execute(
            query.where(row.id.in_(ids)).order_by(row.id).with_for_update()
        )
    ]
    if remembered:
        connection.execute(expired_saves.insert(), remembered)


def mark_deleted(
    connection: sa.Connection, ids: Sequence[int], deleted_us: int, username: str | None
) -> None:
    """Take versions out of use. Each gets a new key, so a save under its id makes a new version."""
    if ids:
        update = versions.update().where(versions.c.id == sa.bindparam("version"))
        connection.execute(
            update.values(deleted_us=deleted_us, deleted_by=username),
            [{"version": each, "request_key": secrets.token_bytes()} for each in ids],
        )


def remove(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Delete versions for good.

    If they have too many pieces for one short transaction they are only given up, and
    `trash.remove_given_up` deletes their rows.
    """
    for batch in batches(ids):
        links = sa.select(version_contents.c.version_id).where(
            version_contents.c.version_id.in_(batch)
        )
        if connection.scalar(links.offset(LINKS_AT_ONCE).limit(1)):
            mark_deleted(connection, batch, GIVEN_UP_US, None)
        else:
            connection.execute(versions.delete().where(versions.c.id.in_(batch)))


def _stored_ids(
    connection: sa.Connection, workspace_id: int, sizes: Mapping[bytes, int]
) -> list[int]:
    """Return the ids of these contents, in order. Raise unless each is sound, and of its size."""
    stored = list(select_by_digest(connection, _SOUND_CONTENTS, workspace_id, list(sizes)))
    for _, digest, size_bytes in stored:
        if size_bytes != sizes[digest]:
            raise InvalidInput(
                f"the piece {digest.hex()} has {size_bytes:,} bytes, but its dtype and shape in "
                f"the manifest need {sizes[digest]:,} bytes"
            )
    if len(stored) < len(sizes):
        raise Conflict(
            f"{len(sizes) - len(stored):,} of the version's {len(sizes):,} pieces are not stored; "
            "call PlanSave, and upload the missing pieces"
        )
    return sorted([row[0] for row in stored])
