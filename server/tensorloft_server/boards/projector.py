"""What a board's projector shows: matrices of checkpoints, and embeddings that were synced."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._values.structure.paths import Path, format_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.access.caller import Caller
from tensorloft_server.boards import vocabulary
from tensorloft_server.boards.records import Board
from tensorloft_server.boards.view import View
from tensorloft_server.programs.blocks import blocks_of, is_floating
from tensorloft_server.runs.embeddings import TENSOR, Embedding, Embeddings
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.service import StoredVersion, Trees

PLUGIN: Final = "projector"
_MOST_VALUES: Final = 1 << 27
"""Half a gigabyte of float32, which is about what a browser's tab can work on."""
_ROWS_ASKED: Final = 100_000
"""How many rows the page asks for. It complains of labels that it has no rows for."""
_TRIALS_SEARCHED: Final = 100
"""How many trials' checkpoints are opened just to tell whether the tab has anything to show."""
_EMBEDDING: Final = re.compile(r"embed|embd|(?<![a-z])(embs?|wte|wpe)(?![a-z])|\bshared\.weight")
_OPTIMIZER: Final = re.compile(r"\b(opt|optim|optimizers?|opt(imizer)?_states?|mu|nu|exp_avg\w*)\b")


@dataclass(frozen=True)
class Matrix:
    """One entry in the projector's list of tensors."""

    name: str
    shape: tuple[int, int]
    files: Mapping[str, Callable[[], Iterator[bytes]]]
    """Under the names of the projector's routes. `tensor` is float32, row by row."""
    ref: str = ""
    """The version that it is in, if it is in one."""
    image_size: tuple[int, int] = (0, 0)

    def first_rows(self, most: int | None) -> tuple[int, Iterator[bytes]]:
        """Return the size of that many rows, or of as many as a browser can take, and them."""
        columns = self.shape[1]
        size_bytes = 4 * columns * _row_count(self.shape, most)
        return size_bytes, _first_bytes(self.files[TENSOR](), size_bytes)


class _Leaf(NamedTuple):
    """A matrix among a version's leaves."""

    number: int
    name: str
    shape: tuple[int, int]


class Projector:
    """Finds and reads the matrices of a board, and of nothing else."""

    def __init__(self, catalog: Catalog, trees: Trees, embeddings: Embeddings) -> None:
        self._catalog = catalog
        self._trees = trees
        self._embeddings = embeddings
        self._embedding_leaves = functools.lru_cache(4096)(self._find_embedding_leaves)
        self._words = functools.lru_cache(4)(functools.partial(vocabulary.words_of, trees))

    def resolve(self, caller: Caller, ref: str, path: object) -> tuple[StoredVersion, int, str]:
        """Return a matrix's version, leaf number and name, or raise if `path` leads to none."""
        version = self._trees.resolve(caller, ref)
        outline = self._trees.outline(version)
        number = outline.leaf_number(path)
        name = _name(outline.paths[number])
        if not _is_matrix(outline.leaf(number).tensor):
            raise InvalidInput(
                f"{name} of {version.ref} is not a matrix of real numbers with at least two rows "
                "and two columns; choose another tensor"
            )
        return version, number, name

    def version_of(self, board: Board) -> StoredVersion | None:
        """Return the version whose matrix the board was opened on, if there is one still."""
        found = self._versions([board.matrix_version_id]) if board.matrix_version_id else []
        return found[0] if found else None

    def has_data(self, view: View) -> bool:
        if not view.weights:
            return False
        if self.version_of(view.board) or self._embeddings.of_trials(view.trial_ids):
            return True
        trial_id = tables.versions.c.trial_id
        last = sa.select(sa.func.max(tables.versions.c.id)).group_by(trial_id)
        with self._catalog.read() as connection:
            ids = [
                each
                for batch in batches(view.trial_ids)
                for each in connection.scalars(last.where(trial_id.in_(batch)))
            ]
        return any(map(self._embedding_leaves, self._versions(sorted(ids)[-_TRIALS_SEARCHED:])))

    def runs(self, view: View, only: str | None = None) -> dict[str, dict[str, Matrix]]:
        """Return the matrices by run and name, of every run that has any or of `only` one.

        Only with `only` are they given their words, as that takes reading a tokenizer.
        """
        if not view.weights:
            return {}
        found: defaultdict[str, dict[str, Matrix]] = defaultdict(dict)
        if (version := self.version_of(view.board)) and only in (None, version.ref):
            matrix = self._stored(version, self._leaf(version, view.board.matrix_leaf or 0), only)
            found[version.ref][matrix.name] = matrix
        trial_ids = [key for key, name in view.run_names.items() if only in (None, name)]
        for embedding in sorted(self._embeddings.of_trials(trial_ids), key=lambda e: e.name):
            found[view.run_names[embedding.trial_id]][embedding.name] = self._synced(embedding)
        newest = {each.trial_id or 0: each for each in self._trees.on_lines(trial_ids)}
        for trial_id, version in newest.items():
            for leaf in self._embedding_leaves(version):
                found[view.run_names[trial_id]][leaf.name] = self._stored(version, leaf, only)
        return dict(sorted(found.items()))

    def _versions(self, ids: Sequence[int]) -> list[StoredVersion]:
        query = versions.ALL_VERSIONS.where(tables.versions.c.id.in_(ids))
        with self._catalog.read() as connection:
            return versions.select(connection, query)

    def _leaf(self, version: StoredVersion, number: int) -> _Leaf:
        outline = self._trees.outline(version)
        rows, columns = outline.leaf(number).tensor.shape
        return _Leaf(number, _name(outline.paths[number]), (rows, columns))

    def _find_embedding_leaves(self, version: StoredVersion) -> list[_Leaf]:
        """An embedding is known by its name. An optimizer's moments of it have that name too."""
        try:
            matrices = [
                self._leaf(version, number)
                for number, leaf in enumerate(self._trees.outline(version).manifest.leaves)
                if _is_matrix(leaf.tensor) and is_floating(dtype_named(leaf.tensor.dtype))
            ]
        except NotFound:  # Retention has just deleted it.
            return []
        return [
            each
            for each in matrices
            if _EMBEDDING.search(each.name.lower()) and not _OPTIMIZER.search(each.name.lower())
        ]

    def _stored(self, version: StoredVersion, leaf: _Leaf, run: str | None) -> Matrix:
        def read() -> Iterator[bytes]:
            tensor = self._trees.outline(version).leaf(leaf.number).tensor
            for block in blocks_of(tensor, self._trees.read(version, leaf.number)):
                with np.errstate(all="ignore"):
                    values = block.astype("<f4")
                yield values.tobytes()

        files = {TENSOR: read}
        if run is not None and vocabulary.fits(
            words := self._words(version), leaf.name, leaf.shape
        ):
            count = _row_count(leaf.shape, _ROWS_ASKED)
            files["metadata"] = lambda: iter([vocabulary.as_metadata(words, count)])
        return Matrix(leaf.name, leaf.shape, files, version.ref)

    def _synced(self, embedding: Embedding) -> Matrix:
        read = self._embeddings.read
        return Matrix(
            embedding.name,
            (embedding.row_count, embedding.column_count),
            {file: functools.partial(read, embedding, file) for file in embedding.sizes},
            image_size=(embedding.image_width, embedding.image_height),
        )


def _row_count(shape: tuple[int, int], most: int | None) -> int:
    rows, columns = shape
    return min(rows, most or rows, max(1, _MOST_VALUES // columns))


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and min(tensor.shape) > 1 and "complex" not in tensor.dtype


def _name(path: Path) -> str:
    """A weights file's names are shown as the file has them."""
    is_flat = len(path) == 1 and isinstance(path[0], str) and path[0]
    return str(path[0]) if is_flat else format_path(path)


def _first_bytes(chunks: Iterable[bytes], size_bytes: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[:size_bytes]
        if (size_bytes := size_bytes - len(chunk)) <= 0:
            return
