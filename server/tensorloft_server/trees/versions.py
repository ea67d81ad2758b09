"""The rows of versions: finding, listing, adding and removing them. Access is checked above."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa
from blake3 import blake3

from tensorloft._core.errors import AlreadyExists, Conflict, InvalidInput, NotFound
from tensorloft._core.limits import METADATA_BYTES
from tensorloft._core.refs import Ref, tree_name
from tensorloft_server.contents.pieces import select_by_digest
from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.tables import trials
from tensorloft_server.storage.catalog import AnySelect, Catalog, batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.tables import manifests, trees, version_contents, versions

FINGERPRINT_BYTES: Final = 16


@dataclass(frozen=True)
class StoredVersion:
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

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.number}"


@dataclass(frozen=True)
class NewVersion:
    """What a saver says of a version."""

    workspace_id: int
    name: str
    step: int | None
    metadata_json: str
    trial_id: int | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", tree_name(self.name))
        METADATA_BYTES.check(len(self.metadata_json.encode()), "the metadata")
        try:
            is_object = isinstance(json.loads(self.metadata_json or "{}"), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise InvalidInput('the metadata is not a JSON object; write it as {"key": "value"}')

    def fingerprint(self, manifest: bytes) -> bytes:
        said = key_of(self.name, self.step, self.metadata_json, self.trial_id)
        return blake3(said + blake3(manifest).digest()).digest(FINGERPRINT_BYTES)


@dataclass(frozen=True)
class CheckedManifest:
    data: bytes
    piece_sizes: Mapping[bytes, int]
    size_bytes: int
    leaf_count: int


def key_of(*parts: str | int | None) -> bytes:
    """Return a short key that stands for `parts`, whatever text they hold."""
    return blake3(json.dumps(parts).encode()).digest(16)


ALL_VERSIONS: Final = sa.select(
    *(
        trees.c[name] if name in ("workspace_id", "name") else versions.c[name]
        for name in StoredVersion.__dataclass_fields__
    )
).join_from(versions, trees)


def select(connection: sa.Connection, query: AnySelect) -> list[StoredVersion]:
    """Run a query that was built from `ALL_VERSIONS`."""
    return [StoredVersion(*row) for row in connection.execute(query)]


def named(workspace_id: int, name: str) -> AnySelect:
    return ALL_VERSIONS.where(trees.c.workspace_id == workspace_id, trees.c.name == name)


def resolve(connection: sa.Connection, workspace_id: int, ref: Ref) -> StoredVersion:
    newest = named(workspace_id, ref.name).order_by(versions.c.number.desc()).limit(1)
    wanted = newest if ref.number is None else newest.where(versions.c.number == ref.number)
    if found := select(connection, wanted):
        return found[0]
    if found := select(connection, newest):
        raise NotFound(
            f"the tree {ref.name!r} has no version {ref.number}; its newest is {found[0].ref}"
        )
    raise NotFound(f"this workspace has no tree named {ref.name!r}; `tensorloft ls` lists them")


def check_exists(connection: sa.Connection, version: StoredVersion) -> None:
    if not connection.scalar(sa.select(versions.c.id).where(versions.c.id == version.id)):
        raise NotFound(f"{version.ref} has been deleted")


def made_by(
    connection: sa.Connection, request_key: bytes, fingerprint: bytes | None, rank: int = 0
) -> StoredVersion | None:
    """Return the version that an earlier try of this request made, if one did."""
    query = ALL_VERSIONS.add_columns(versions.c.fingerprints)
    row = connection.execute(query.where(versions.c.request_key == request_key)).first()
    if row is None:
        return None
    version = StoredVersion(*row[:-1])
    if fingerprint and not row.fingerprints.startswith(fingerprint, rank * FINGERPRINT_BYTES):
        raise AlreadyExists(
            f"this request id or save id has already made {version.ref}, from other values; use a "
            "new one for each save"
        )
    return version


def with_manifest(
    connection: sa.Connection, new: NewVersion, manifest: CheckedManifest
) -> StoredVersion | None:
    same = named(new.workspace_id, new.name).where(
        versions.c.manifest_digest == blake3(manifest.data).digest()
    )
    return next(iter(select(connection, same.order_by(versions.c.number.desc()).limit(1))), None)


def insert(
    catalog: Catalog,
    connection: sa.Connection,
    new: NewVersion,
    manifest: CheckedManifest,
    **row: Any,
) -> StoredVersion:
    """Add a version, with `request_key`, `fingerprints` and `sent_bytes` in `row`."""
    if new.trial_id is not None:
        trial = sa.select(trials.c.id).where(trials.c.id == new.trial_id)
        if connection.scalar(trial.with_for_update(read=True, key_share=True)) is None:
            raise NotFound(f"trial {new.trial_id} was deleted; open it again to start it afresh")
    content_ids = _content_ids(connection, new.workspace_id, manifest.piece_sizes)
    tree_id, number = connection.execute(
        catalog.insert(trees)
        .values(workspace_id=new.workspace_id, name=new.name, last_number=1)
        .on_conflict_do_update(
            index_elements=["workspace_id", "name"], set_={"last_number": trees.c.last_number + 1}
        )
        .returning(trees.c.id, trees.c.last_number)
    ).one()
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
            "manifest_digest": blake3(manifest.data).digest(),
            **row,
        },
    ).scalar_one()
    connection.execute(manifests.insert(), {"version_id": version_id, "data": manifest.data})
    for batch in batches(content_ids):
        used = sa.select(sa.literal(version_id), contents.c.id).where(
            contents.c.id.in_(sa.bindparam("ids"))
        )
        link = version_contents.insert().from_select(["version_id", "content_id"], used)
        connection.execute(link, {"ids": batch})
    return select(connection, ALL_VERSIONS.where(versions.c.id == version_id))[0]


def remove(connection: sa.Connection, ids: Sequence[int]) -> int:
    return sum(
        connection.execute(versions.delete().where(versions.c.id.in_(batch))).rowcount
        for batch in batches(ids)
    )


def _content_ids(
    connection: sa.Connection, workspace_id: int, sizes: Mapping[bytes, int]
) -> list[int]:
    query = sa.select(contents.c.id, contents.c.digest, contents.c.size_bytes)
    ids = []
    for content_id, digest, size_bytes in select_by_digest(
        connection, query.where(~contents.c.damaged), workspace_id, list(sizes)
    ):
        if size_bytes != sizes[digest]:
            raise InvalidInput(
                f"the piece {digest.hex()} has {size_bytes:,} bytes, but the dtype and shape that "
                f"the manifest gives it need {sizes[digest]:,}"
            )
        ids.append(content_id)
    if len(ids) < len(sizes):
        raise Conflict(
            f"{len(sizes) - len(ids):,} of the version's {len(sizes):,} pieces are not stored; "
            "plan the save and upload them"
        )
    return ids
