"""The rules of trees: who may find, read and delete which versions."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput, NotFound, StorageFull, Unavailable
from tensorloft._core.refs import Ref, tree_name
from tensorloft._values.blocks import View
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.trials import registry
from tensorloft_server.runs.trials.attempts import Kind
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import aliases, retention, scoring, tables, trash, versions
from tensorloft_server.trees.checkpoints import Checkpoints, Committed
from tensorloft_server.trees.drafts import Draft
from tensorloft_server.trees.history import History
from tensorloft_server.trees.loads import Loads
from tensorloft_server.trees.outlines import Outlines
from tensorloft_server.trees.saves import Saves
from tensorloft_server.trees.slicing import selection_of
from tensorloft_server.trees.versions import ALL_VERSIONS, Metric, NewVersion, Retention
from tensorloft_server.trees.versions import StoredVersion as StoredVersion

_DAY_US: Final = 86_400_000_000

Page = tuple[list[StoredVersion], str]
"""Versions, and the token of the next page if there is one."""


class Trees:
    """Finds, lists, ranks and deletes versions. `saves`, `loads` and `aliases` do the rest."""

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs) -> None:
        self._catalog = runtime.catalog
        self.outlines = Outlines(runtime, contents)
        self._stopping = runtime.stopping
        self._leases = contents.leases
        self._packs = contents.packs
        self.aliases = aliases.Aliases(runtime.catalog)
        runs.trees = checkpoints = Checkpoints(runtime.catalog, contents.room)
        self.saves = Saves(runtime, checkpoints, contents, self.outlines)
        self.loads = Loads(runtime, self.outlines, contents)
        self.history = History(runtime, contents, self.outlines, self.loads)

    def resolve(self, caller: Caller, ref: str) -> StoredVersion:
        workspace_id = caller.require(Role.VIEWER)
        with self._catalog.read() as connection:
            return versions.resolve(connection, workspace_id, Ref.parse(ref))

    def outline(self, version: StoredVersion) -> Outline:
        """Return the version's structure, with stand-ins for its large leaves; see `Outlines`."""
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
    def writing(self, new: NewVersion, request_id: str) -> Iterator[Draft]:
        """Yield the draft of a version from `saves.describe`, which the server makes itself."""

        def publish(manifest: Manifest) -> Committed:
            return self.saves.commit(lease.id, request_id, new, manifest.SerializeToString())

        with (
            self._leases.held(new.workspace_id, "upload") as lease,
            Draft(self._packs, lease, publish) as draft,
        ):
            yield draft

    def list_trees(self, caller: Caller, prefix: str, page_size: int, page_token: str) -> Page:
        """Return the newest version of each tree whose name begins with `prefix`."""
        name, other = tables.trees.c.name, tables.versions.alias()
        newest = sa.select(sa.func.max(other.c.number)).where(other.c.tree_id == tables.trees.c.id)
        newest = newest.where(other.c.deleted_us.is_(None))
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
        if not page[0] and (present := self._present_name(caller, name, page_token)) != name:
            return self.list_versions(caller, present, page_size, page_token)
        return page

    def list_of_trial(
        self, caller: Caller, trial_id: int, page_size: int, page_token: str
    ) -> tuple[list[tuple[StoredVersion, bool]], str]:
        """List a trial's versions in the order made, each with whether it was abandoned."""
        size = min(paging.page_size(page_size), 500)
        with self._catalog.read() as connection:
            line = Line(connection, registry.trial_by_id(connection, caller, trial_id).id)
            found = line.in_order(versions.of_trial(connection, trial_id))
        on_line = {each.id for each in line.on_line(found)}

        def key(version: StoredVersion) -> tuple[int, int]:
            return int(line.made_at(version) * 1e6), version.id

        after = paging.after_key(page_token, int, int)
        found = sorted((each for each in found if not after or key(each) > after), key=key)
        token = paging.page_token(*key(found[size - 1])) if len(found) > size else ""
        return [(each, each.id not in on_line) for each in found[:size]], token

    def line_of(self, caller: Caller, trial_id: int, attempt_key: str = "") -> list[StoredVersion]:
        """Return the checkpoints that a trial has not abandoned, oldest first.

        A trial that has none yet has the version that it began from, if any. The resume of the
        attempt with `attempt_key` counts even before that has trained.
        """
        with self._catalog.read() as connection:
            trial = registry.trial_by_id(connection, caller, trial_id)
            line = Line(connection, trial.id, attempt_key)
            every = versions.of_trial(connection, trial.id)
            if found := line.to_resume(every):
                return found
            for attempt in line.launches[-1:] or [*line.attempts.values()][::-1]:
                began_from = ALL_VERSIONS.where(tables.versions.c.id == attempt.resumed_version_id)
                if attempt.kind == Kind.CONTINUES and (
                    found := versions.select(connection, began_from)
                ):
                    return found
            # The checkpoint that it went back to is gone. A launch that starts has none.
            return [] if line.begins_anew else line.in_order(every)[-1:]

    def on_lines(self, trial_ids: Sequence[int]) -> list[StoredVersion]:
        """Return the checkpoints that boards draw for these trials, oldest first, to anyone."""
        by_trial = defaultdict(list)
        for version in self.of_trials(trial_ids):
            by_trial[version.trial_id or 0].append(version)
        with self._catalog.read() as connection:
            return [
                version
                for trial_id, own in by_trial.items()
                for version in Line(connection, trial_id).on_line(own, as_drawn=True)
            ]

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

    def best(
        self, caller: Caller, trial_id: int, metric: Metric
    ) -> tuple[StoredVersion, float, Metric]:
        """Return the best checkpoint of the run, abandoned or not, with its score and metric."""
        with self._catalog.read() as connection:
            line = Line(connection, registry.trial_by_id(connection, caller, trial_id).id)
            every = versions.of_trial(connection, trial_id)
            metric = retention.as_kept(connection, trial_id, metric)
            scores = retention.scores_of(connection, every, metric.tag)
            run = line.in_order(line.of_run(every))
        if not (ranked := retention.best_first(run, scores, metric)):
            raise retention.unranked(run, metric)
        return ranked[0], scores[ranked[0].id], metric

    def score(self, caller: Caller, ref: str, scores: Mapping[str, float]) -> StoredVersion:
        """Add scores to a version, and return it."""
        workspace_id = caller.require(Role.EDITOR)
        with self._catalog.write() as connection:
            version = versions.resolve(connection, workspace_id, Ref.parse(ref))
            scoring.add(connection, caller, version, scores)
            return versions.resolve(connection, workspace_id, Ref(version.name, version.number))

    def delete(
        self,
        caller: Caller,
        text: str,
        all_versions: bool,
        request_id: str = "",
        permanent: bool = False,
    ) -> int:
        """Move one version or all of a tree's to the trash, and return how many that was.

        With `permanent`, those that the caller saved are removed at once.
        """
        workspace_id, ref = caller.require(Role.EDITOR), Ref.parse(text)
        if ref.alias or all_versions == (ref != Ref(ref.name)):
            raise InvalidInput(
                f"say what to delete: name one version, as in {ref.name}@1, or to delete all "
                "versions pass only the tree's name with all_versions=True (--all)"
            )
        key = versions.key_of(workspace_id, str(ref), request_id or secrets.token_hex())
        done = tables.deletions.c
        self._catalog.make_room()
        with self._leases.transaction() as connection:
            self._catalog.lock(connection, key.hex())
            count = connection.scalar(sa.select(done.deleted_count).where(done.request_key == key))
            if count is not None:
                return int(count)
            aliases.hold_still(self._catalog, connection, workspace_id)
            found = [versions.resolve(connection, workspace_id, ref)]
            if all_versions and found[0].name != ref.name:
                raise NotFound(
                    f"the tree {ref.name!r} has been renamed to {found[0].name!r}; use the new name"
                )
            if all_versions:
                found = versions.select(connection, versions.named(workspace_id, ref.name))
            for version in found:
                if version.aliases:
                    raise Conflict(
                        f"{version.ref} has the alias {version.aliases[0]!r}, so nothing was "
                        "deleted; move that alias to another version, or remove it with "
                        f"`tensorloft alias remove {version.name}@{version.aliases[0]}` "
                        "(`loft.unalias` in Python)"
                    )
            count = trash.discard(connection, caller.username, found, permanent)
            connection.execute(
                tables.deletions.insert().values(
                    request_key=key, deleted_count=count, created_us=now_us()
                )
            )
        self.remove_given_up()
        return count

    def prune(
        self,
        caller: Caller,
        name: str,
        trial_id: int | None,
        rule: Retention,
        permanent: bool = False,
    ) -> int:
        """Delete the versions of a tree, or of a trial in it, that `rule` does not keep.

        Returns how many went, as by `delete`. Aliased versions, and those that an attempt needs,
        are kept. `keep_last` counts the checkpoints on a trial's line before those that are not.
        """
        workspace_id = caller.require(Role.EDITOR)
        retention.check(rule)
        self._catalog.make_room()
        with self._leases.transaction() as connection:
            aliases.hold_still(self._catalog, connection, workspace_id)
            if trial_id is None:
                trial = registry.trial_of_tree(connection, workspace_id, name := tree_name(name))
            else:
                trial = registry.trial_by_id(connection, caller, trial_id)
                name = trial.tree_name if trial.saves_to(name and tree_name(name)) else name
            query = versions.named(workspace_id, name).order_by(tables.versions.c.id)
            present = [
                e for e in versions.select(connection, query) if trial_id in (None, e.trial_id)
            ]
            if not present:
                raise NotFound(f"there are no versions of {name!r} to prune")
            if trial:
                line = Line(connection, trial.id)
                kept = {each.id for each in line.to_resume([e for e in present if e.trial_id])}
                present = line.in_order(present)
                present.sort(key=lambda each: each.trial_id is None or each.id in kept)
            expired = retention.expired(connection, present, rule)
            found = expired.scored + expired.unscored
            count = trash.discard(connection, caller.username, found, permanent)
        self.remove_given_up()
        return count

    def remove_given_up(self) -> None:
        """Delete the rows of versions that are gone for good. A later call can finish that."""
        with suppress(StorageFull, Unavailable):
            trash.remove_given_up(self._catalog, self._leases, self._stopping)

    def expire_deletion_records(self) -> None:
        """Forget the request ids of deletions that are too old to be retried."""
        with self._catalog.write() as connection:
            for table in tables.deletions, tables.expired_saves:
                connection.execute(table.delete().where(table.c.created_us < now_us() - _DAY_US))

    def _present_name(self, caller: Caller, name: str, page_token: str) -> str:
        """Return the name that a tree has since its trial was renamed, or raise `NotFound`."""
        try:
            return self.resolve(caller, name).name
        except NotFound:
            if page_token:  # It was deleted between two pages.
                return name
            raise

    def _page(self, query: sa.Select[Any], key: sa.Column[Any], size: int, token: str) -> Page:
        size = paging.page_size(size)
        if after := paging.after_key(token, str if key.name == "name" else int):
            query = query.where(key > after[0])
        with self._catalog.read() as connection:
            found = versions.select(connection, query.order_by(key).limit(size + 1))
        if len(found) <= size:
            return found, ""
        return found[:size], paging.page_token(getattr(found[size - 1], key.name))
