"""Checking a store: its blobs against its catalog, and the catalog against itself."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, InvalidInput, NotFound
from tensorloft._core.limits import MIB
from tensorloft._values.manifests.pieces import checked_pieces
from tensorloft._values.structure.folders import FILES, all_leaves
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import format_path
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest
from tensorloft_server.access.tables import workspaces
from tensorloft_server.contents import pieces
from tensorloft_server.contents.packs import BLOB_FOLDER
from tensorloft_server.contents.pieces import Content
from tensorloft_server.contents.scanning import USED_BLOBS, scan
from tensorloft_server.contents.tables import ENCODING_HOLDS, blobs, contents, encodings
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees import versions
from tensorloft_server.trees.large_leaves import LargeLeaf
from tensorloft_server.trees.manifests import Row
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.tables import version_contents
from tensorloft_server.trees.tables import versions as version_rows
from tensorloft_server.trees.versions import (
    ALL_VERSIONS,
    IS_IN_TRASH,
    IS_LIVE,
    STORED_VERSIONS,
    StoredVersion,
)

_REPORT_EVERY_BYTES: Final = 64 * MIB
_FOUND_EARLIER: Final = "an earlier read or check found it damaged"


@dataclass(frozen=True)
class Checked:
    """How far a check has got."""

    checked_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Damage:
    """A problem that a check found, and the version and tensor that it affects, if any."""

    problem: str
    workspace: str = ""
    ref: str = ""
    tensor: str = ""


class Checker:
    """Runs `fsck` over the database, the blobs, the versions and the series."""

    def __init__(self, runtime: Runtime, runs: Runs, trees: Trees) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._runs = runs
        self._outlines = trees.outlines

    def check(self, deep: bool, trash: bool) -> Iterator[Checked | Damage]:
        """Name what is in the trash only if asked, since deleting is a remedy for damage."""
        yield from self._check_database(deep)
        problems: dict[Content, str] = {}
        yield from self._check_blobs(deep, problems)
        by_id = {each.id: text for each, text in problems.items()}
        yield from self._check_versions(deep, trash, by_id)
        yield from map(Damage, self._runs.check(deep, trash))

    def _check_database(self, deep: bool) -> list[Damage]:
        if not self._catalog.is_sqlite:
            return []  # PostgreSQL checks its own pages as it reads them.
        with self._catalog.read() as connection:
            check = connection.exec_driver_sql(f"PRAGMA {'integrity' if deep else 'quick'}_check")
            lines = [line for line in check.scalars() if line != "ok"]
            dangling = connection.exec_driver_sql("PRAGMA foreign_key_check").scalars()
            lines += [
                f"rows of {table} refer to rows that do not exist"
                for table in sorted(set(dangling))
            ]
        return [Damage(f"the database is damaged, so restore a backup: {line}") for line in lines]

    def _check_blobs(self, deep: bool, problems: dict[Content, str]) -> Iterator[Checked]:
        """Mark what is damaged. A piece that the collector moves meanwhile is not marked."""
        with self._catalog.read() as connection:
            rows = connection.execute(USED_BLOBS.order_by(blobs.c.id)).all()
        sizes = {info.key: info.size_bytes for info in self._blobs.list(BLOB_FOLDER)}
        total_bytes, checked_bytes, reported_bytes = sum(row.size_bytes for row in rows), 0, 0
        for blob in rows:
            size_bytes = sizes.get(blob.key, 0)
            if not deep and size_bytes >= blob.size_bytes:
                continue
            with self._catalog.read() as connection:
                found = pieces.in_blob(connection, blob.id)
            if deep:
                for chunk in scan(self._blobs, found, blob.size_bytes, problems):
                    checked_bytes += len(chunk)
                    if checked_bytes - reported_bytes > _REPORT_EVERY_BYTES:
                        reported_bytes = checked_bytes
                        yield Checked(checked_bytes, total_bytes)
                repaired = [each for each in found if each.damaged and each not in problems]
                pieces.mark(self._catalog, repaired, damaged=False)
            else:
                lost = (each for each in found if each.blob_offset + each.stored_bytes > size_bytes)
                problems |= dict.fromkeys(lost, pieces.SHORT if size_bytes else pieces.MISSING)
            # A base that could not be read may only have moved. If not, its own mark spreads.
            bad = [each for each in found if problems.get(each, pieces.BASE) != pieces.BASE]
            pieces.mark(self._catalog, bad, damaged=True)
        self._recheck_patches(problems)
        yield Checked(total_bytes, total_bytes)

    def _recheck_patches(self, problems: dict[Content, str]) -> None:
        """Clear the mark of each patch whose base has been repaired, and explain the others."""
        marked = sa.select(contents.c.id).join(encodings, ENCODING_HOLDS)
        marked = marked.where(contents.c.damaged, encodings.c.base_id.is_not(None))
        with self._catalog.read() as connection:
            found = pieces.by_id(connection, connection.scalars(marked).all())
        repaired = []
        for each in found.values():
            has_bad_root = each.chain[0].damaged
            if problem := pieces.BASE if has_bad_root else pieces.problem_of(self._blobs, each):
                problems[each] = problem
            else:
                repaired.append(each)
        pieces.mark(self._catalog, repaired, damaged=False)

    def _check_versions(
        self, deep: bool, trash: bool, problems: dict[int, str]
    ) -> Iterator[Damage]:
        damaged: dict[int, dict[bytes, str]] = defaultdict(dict)
        with self._catalog.read() as connection:
            names = dict(connection.execute(sa.select(workspaces.c.id, workspaces.c.name)).all())
            uses = sa.select(version_contents, contents.c.digest).join_from(
                version_contents, contents
            )
            for use in connection.execute(uses.where(contents.c.damaged)):
                damaged[use.version_id][use.digest] = problems.get(use.content_id, _FOUND_EARLIER)
            wanted = STORED_VERSIONS.where(IS_LIVE | IS_IN_TRASH) if trash else ALL_VERSIONS
            every = versions.select(connection, wanted.order_by(version_rows.c.id))
            in_trash = set(connection.scalars(sa.select(version_rows.c.id).where(~IS_LIVE)))
        for version in every:
            if deep or version.id in damaged:
                note = " (the version is in the trash)" if version.id in in_trash else ""
                for problem, name in self._check_version(version, deep, damaged[version.id]):
                    yield Damage(problem + note, names[version.workspace_id], version.ref, name)

    def _check_version(
        self, version: StoredVersion, deep: bool, damaged: dict[bytes, str]
    ) -> Iterator[tuple[str, str]]:
        """Yield each problem, with the name of the leaf that has it, if it is not all of them."""
        try:
            row = self._outlines.row(version)
            outline = Outline(Manifest.FromString(self._outlines.with_stand_ins(version, row)))
            lost = self._missing_contents(version, row, outline) if deep else {}
        except NotFound:
            return
        except (CorruptData, InvalidInput) as error:
            yield str(error), ""
            return
        lost |= damaged
        yield from ((f"its manifest: {lost[d]}", "") for d in row.content_sizes if d in lost)
        for number, leaf in enumerate(all_leaves(outline.manifest) if lost else ()):
            if problem := next((lost[d] for d in _digests(leaf) if d in lost), None):
                path = outline.paths[number]
                yield (
                    problem,
                    f"the file {path[1]!s}" if path[:1] == (FILES,) else format_path(path),
                )

    def _missing_contents(
        self, version: StoredVersion, row: Row, outline: Outline
    ) -> dict[bytes, str]:
        query = sa.select(contents.c.digest, contents.c.size_bytes).join(version_contents)
        with self._catalog.read() as connection:
            versions.check_exists(connection, version)
            linked = set(
                map(
                    tuple,
                    connection.execute(query.where(version_contents.c.version_id == version.id)),
                )
            )
        needed = {**checked_pieces(outline)[0], **row.content_sizes}
        for large in () if row.leaves else map(LargeLeaf.behind, outline.manifest.leaves):
            if large:
                needed[large.digest] = large.size_bytes
        return {
            digest: "the database has no record of one of its pieces"
            for digest, _ in needed.items() - linked
        }


def _digests(leaf: Leaf) -> list[bytes]:
    large = LargeLeaf.behind(leaf)
    return [large.digest] if large else [piece.digest for piece in leaf.tensor.pieces]
