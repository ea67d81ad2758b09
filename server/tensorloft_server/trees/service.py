"""The rules of trees: who may find, read and delete which versions."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.refs import Ref, tree_name
from tensorloft._values.blocks import View
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import retention, tables, versions
from tensorloft_server.trees.drafts import Draft
from tensorloft_server.trees.loads import Loads
from tensorloft_server.trees.outlines import Outlines
from tensorloft_server.trees.retention import Metric
from tensorloft_server.trees.saves import Saves
from tensorloft_server.trees.slicing import selection_of
from tensorloft_server.trees.versions import ALL_VERSIONS
from tensorloft_server.trees.versions import StoredVersion as StoredVersion

_DAY_US: Final = 86_400_000_000

Page = tuple[list[StoredVersion], str]
"""Versions, and the token of the next page if there is one."""


class Trees:
    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs) -> None:
        self._catalog = runtime.catalog
        self._runs = runs
        self.outlines = Outlines(runtime.catalog)
        self._leases = contents.leases
        self._packs = contents.packs
        self.saves = Saves(runtime, runs, self._leases, self._packs)
        self.loads = Loads(runtime, self.outlines)

    def resolve(self, caller: Caller, ref: str) -> StoredVersion:
        workspace_id = caller.require(Role.VIEWER)
        with self._catalog.read() as connection:
            return versions.resolve(connection, workspace_id, Ref.parse(ref))

    def outline(self, version: StoredVersion) -> Outline:
        return self.outlines.of(version)

    def read(
        self, version: StoredVersion, leaf_number: int, box: Box | None = None
    ) -> Iterator[View]:
        """Yield the verified bytes of a tensor, or of a box inside it, in C order."""
        return self.loads.read(version, leaf_number, None if box is None else selection_of(box))

    def read_each(
        self, version: StoredVersion, leaf_numbers: Sequence[int]
    ) -> Iterator[Iterator[View]]:
        """Yield what `read` would for each whole tensor, with one query for thousands of them."""
        return self.loads.read_each(version, leaf_numbers)

    @contextmanager
    def writing(
        self, caller: Caller, name: str, request_id: str, trial_id: int | None = None
    ) -> Iterator[Draft]:
        """Yield the draft of a version that the server makes for the caller."""
        new = self.saves.describe(caller, name, None, "", trial_id)

        def publish(manifest: Manifest, step: int | None, metadata_json: str) -> StoredVersion:
            described = replace(new, step=step, metadata_json=metadata_json)
            return self.saves.commit(lease.id, request_id, described, manifest)

        with (
            self._leases.held(new.workspace_id) as lease,
            Draft(self._packs, lease, publish) as draft,
        ):
            yield draft

    def list_trees(self, caller: Caller, prefix: str, page_size: int, page_token: str) -> Page:
        """Return the newest version of each tree whose name begins with `prefix`."""
        name, other = tables.trees.c.name, tables.versions.alias()
        newest = sa.select(sa.func.max(other.c.number)).where(other.c.tree_id == tables.trees.c.id)
        query = ALL_VERSIONS.where(
            tables.trees.c.workspace_id == caller.require(Role.VIEWER),
            tables.versions.c.number == newest.scalar_subquery(),
        )
        if "\0" in prefix:
            return [], ""
        if prefix:
            query = query.where(name >= prefix, sa.func.substr(name, 1, len(prefix)) == prefix)
        return self._page(query, name, page_size, page_token)

    def list_versions(self, caller: Caller, name: str, page_size: int, page_token: str) -> Page:
        """Return a tree's versions, oldest first, or raise `NotFound` if it has none."""
        query = versions.named(caller.require(Role.VIEWER), tree_name(name))
        page = self._page(query, tables.versions.c.number, page_size, page_token)
        if not page[0] and not page_token:
            self.resolve(caller, name)
        return page

    def list_of_trial(self, caller: Caller, trial_id: int, page_size: int, page_token: str) -> Page:
        query = ALL_VERSIONS.where(
            tables.versions.c.trial_id == self._runs.trial(caller, trial_id).id
        )
        return self._page(query, tables.versions.c.id, page_size, page_token)

    def of_trials(self, trial_ids: Sequence[int]) -> list[StoredVersion]:
        """Return the trials' versions, oldest first, to anyone."""
        with self._catalog.read() as connection:
            found = [
                version
                for batch in batches(trial_ids)
                for version in versions.select(
                    connection, ALL_VERSIONS.where(tables.versions.c.trial_id.in_(batch))
                )
            ]
        return sorted(found, key=lambda version: version.id)

    def best(self, caller: Caller, trial_id: int, metric: Metric) -> tuple[StoredVersion, float]:
        candidates = self.of_trials([self._runs.trial(caller, trial_id).id])
        return retention.ranked(self._runs, candidates, metric)[0]

    def delete(self, caller: Caller, text: str, all_versions: bool, request_id: str = "") -> int:
        """Delete one version or all of a tree's, and return how many that was."""
        workspace_id, ref = caller.require(Role.EDITOR), Ref.parse(text)
        if all_versions == (ref.number is not None):
            raise InvalidInput(
                f"say what to delete: one version, as in {ref.name}@1, or all of them, with the "
                "bare name and all_versions=True (--all)"
            )
        key = versions.key_of(workspace_id, str(ref), request_id or secrets.token_hex())
        done = tables.deletions.c
        self._catalog.make_room()
        with self._leases.transaction() as connection:
            self._catalog.lock(connection, key.hex())
            count = connection.scalar(sa.select(done.deleted_count).where(done.request_key == key))
            if count is not None:
                return int(count)
            doomed = [versions.resolve(connection, workspace_id, ref)]
            if all_versions:
                doomed = versions.select(connection, versions.named(workspace_id, ref.name))
            count = versions.remove(connection, [version.id for version in doomed])
            connection.execute(
                tables.deletions.insert().values(
                    request_key=key, deleted_count=count, created_us=now_us()
                )
            )
            return count

    def prune(
        self,
        caller: Caller,
        name: str,
        trial_id: int | None,
        keep_last: int,
        keep_best: int,
        metric: Metric,
    ) -> int:
        """Delete all but the newest and the best versions, and return how many went."""
        query = versions.named(caller.require(Role.EDITOR), tree_name(name))
        if trial_id is not None:
            query = query.where(tables.versions.c.trial_id == trial_id)
        with self._catalog.read() as connection:
            present = versions.select(connection, query.order_by(tables.versions.c.number))
        if not present:
            raise NotFound(f"there are no versions of {name!r} to prune")
        doomed = retention.surplus(self._runs, present, keep_last, keep_best, metric)
        if not doomed:
            return 0
        self._catalog.make_room()
        with self._leases.transaction() as connection:
            return versions.remove(connection, [version.id for version in doomed])

    def expire_deletion_records(self) -> None:
        """Forget the request ids of deletions that are too old to be retried."""
        deletions = tables.deletions
        with self._catalog.write() as connection:
            connection.execute(
                deletions.delete().where(deletions.c.created_us < now_us() - _DAY_US)
            )

    def _page(self, query: sa.Select[Any], key: sa.Column[Any], size: int, token: str) -> Page:
        size = paging.page_size(size)
        if after := paging.after_key(token, str if key.name == "name" else int):
            query = query.where(key > after[0])
        with self._catalog.read() as connection:
            found = versions.select(connection, query.order_by(key).limit(size + 1))
        if len(found) <= size:
            return found, ""
        return found[:size], paging.page_token(getattr(found[size - 1], key.name))
