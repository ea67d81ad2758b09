"""Trees as the Hugging Face Hub's repos: finding a revision, and listing its files."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

import sqlalchemy as sa
from blake3 import blake3
from cachetools import LRUCache

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.limits import MIB
from tensorloft._core.refs import Ref, tree_name
from tensorloft._values.structure.outline import Outline
from tensorloft._values.weights.layouts import FileLayout
from tensorloft._values.weights.models import repo_files
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees import repo_ids, tables, versions
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import ALL_VERSIONS, StoredVersion

MAIN: Final = "main"
_KEPT_NAMES: Final = 4096
# Of their serialised manifests, as in `outlines`.
_KEPT_BYTES: Final = 8 * MIB
_MOST_KEPT: Final = 16


class RevisionNotFound(NotFound):
    """The tree is there, but it has no such version, or none that can be served."""


@dataclass(frozen=True)
class Snapshot:
    """The files of one version of a repo."""

    version: StoredVersion
    outline: Outline
    files: Mapping[str, FileLayout]
    _etags: dict[str, str] = field(default_factory=dict)

    @cached_property
    def commit(self) -> str:
        return repo_ids.commit_of(self.version)

    @cached_property
    def folders(self) -> set[str]:
        return {path[:at] for path in self.files for at, each in enumerate(path) if each == "/"}

    def etag(self, path: str) -> str:
        """Return 40 digits that stand for a file's bytes, so that clients cache equal files once.

        With 64, a client would take them for the file's SHA-256.
        """
        if path not in self._etags:
            file = self.files[path]
            hasher = blake3(b"%d %d " % (len(file.head), file.alignment) + file.head)
            for number, _ in file.tensors:
                tensor = self.outline.leaf(number).tensor
                hasher.update(blake3(tensor.SerializeToString(deterministic=True)).digest())
            self._etags[path] = hasher.hexdigest(20)
        return self._etags[path]


class Repos:
    """Answers the Hub's questions for a viewer of the workspace."""

    def __init__(self, catalog: Catalog, trees: Trees) -> None:
        self._catalog = catalog
        self._trees = trees
        self._lock = threading.Lock()
        self._names = LRUCache[str, str](_KEPT_NAMES)
        self._snapshots = LRUCache[int, Snapshot](_KEPT_BYTES, getsizeof=_weight)

    def snapshot(self, caller: Caller, repo: str, revision: str) -> Snapshot:
        """Raises `RevisionNotFound`, or a plain `NotFound` if there is no such tree."""
        workspace_id = caller.require(Role.VIEWER)
        with self._catalog.read() as connection:
            name = self._name(connection, workspace_id, repo)
            try:
                version = _at_revision(connection, workspace_id, name, revision)
            except (InvalidInput, NotFound) as error:
                versions.resolve(connection, workspace_id, Ref(name))
                raise RevisionNotFound(str(error)) from None
        return self.snapshot_of(version)

    def snapshot_of(self, version: StoredVersion) -> Snapshot:
        with self._lock:
            kept = self._snapshots.get(version.id)
        if kept and kept.version.ref == version.ref:
            return kept
        outline = self._trees.outline(version)
        try:
            snapshot = Snapshot(version, outline, repo_files(outline, version.ref))
        except InvalidInput as error:
            raise RevisionNotFound(f"{version.ref} cannot be served as files: {error}") from None
        with self._lock, suppress(ValueError):  # It is too large to keep.
            self._snapshots[version.id] = snapshot
        return snapshot

    def refs(self, caller: Caller, repo: str) -> tuple[dict[str, str], dict[str, str]]:
        """Return the commits of `main` and of each alias, and those of each version's number."""
        workspace_id = caller.require(Role.VIEWER)
        with self._catalog.read() as connection:
            name = self._name(connection, workspace_id, repo)
            newest = versions.resolve(connection, workspace_id, Ref(name))
            query = versions.named(workspace_id, newest.name).order_by(tables.versions.c.number)
            every = versions.select(connection, query)
        aliased = {MAIN: newest} | {alias: each for each in every for alias in each.aliases}
        return (
            {alias: repo_ids.commit_of(each) for alias, each in aliased.items()},
            {str(each.number): repo_ids.commit_of(each) for each in every},
        )

    def _name(self, connection: sa.Connection, workspace_id: int, repo: str) -> str:
        if (name := repo_ids.name_in(repo)) is not None:
            return tree_name(name)
        with self._lock:  # An id follows from its name alone, so no entry goes stale.
            name = self._names.get(repo)
        here = sa.select(tables.trees.c.name).filter_by(workspace_id=workspace_id)
        if name and connection.scalar(here.filter_by(name=name)):
            return name
        for each in connection.scalars(here).all():
            if repo_ids.repo_id(each) == repo:
                with self._lock:
                    self._names[repo] = each
                return str(each)
        raise NotFound(
            f"no tree has the repo id {repo[:200]!r}; the console shows the repo id of each tree"
        )


def _weight(snapshot: Snapshot) -> int:
    return max(snapshot.outline.manifest.ByteSize(), _KEPT_BYTES // _MOST_KEPT)


def _at_revision(
    connection: sa.Connection, workspace_id: int, name: str, revision: str
) -> StoredVersion:
    revision = revision.removeprefix("refs/heads/").removeprefix("refs/tags/")
    if repo_ids.COMMIT.fullmatch(revision):
        return _at_commit(connection, workspace_id, name, revision)
    if revision == MAIN:
        newest = versions.resolve(connection, workspace_id, Ref(name))
        return versions.in_tree(connection, workspace_id, Ref(newest.name, alias=MAIN)) or newest
    return versions.resolve(connection, workspace_id, Ref.parse(f"{name}@{revision}"))


def _at_commit(
    connection: sa.Connection, workspace_id: int, name: str, commit: str
) -> StoredVersion:
    """Look in the tree, then among what has moved out of it, and then where that has gone."""
    row, former, old = tables.versions.c, tables.former_refs.c, tables.trees.alias()
    moved = sa.select(former.version_id).join(old, old.c.id == former.tree_id)
    moved = moved.where(old.c.workspace_id == workspace_id, old.c.name == name)

    def queries() -> Iterator[sa.Select[tuple[object, ...]]]:
        yield versions.named(workspace_id, name)
        yield ALL_VERSIONS.where(row.id.in_(moved))
        yield versions.named(
            workspace_id, versions.resolve(connection, workspace_id, Ref(name)).name
        )

    made_then = row.created_us == repo_ids.created_us_in(commit)
    for query in queries():
        for version in versions.select(connection, query.where(made_then)):
            if repo_ids.commit_of(version) == commit:
                return version
    raise NotFound(
        f"the tree {name!r} has no commit {commit}; either that version has been deleted, or the "
        "commit comes from another server"
    )
