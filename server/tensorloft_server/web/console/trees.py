"""Pages of trees: their versions, tensors, statistics and differences."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Path, format_path
from tensorloft._values.table import table_leaves, table_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft_server.programs.scans import describe_leaf
from tensorloft_server.web.console.page_requests import PageRequest, view

routes: Final = web.RouteTableDef()

# Names may hold slashes and dots, which a path would not keep, so they travel in the query.


@dataclass(frozen=True)
class _Leaf:
    """A row of the table of a version's tensors."""

    name: str
    dtype: str = ""
    shape: Sequence[int] = ()
    size_bytes: int = 0
    value: str = ""
    """For a leaf that is no tensor."""


@routes.get("/w/{workspace}/trees")
@view
def _list(page: PageRequest) -> web.Response:
    listing = partial(page.domains.trees.list_trees, page.caller, page.query("prefix").strip())
    return page.render("trees", rows=page.paged(listing))


@routes.get("/w/{workspace}/versions")
@view
def _versions(page: PageRequest) -> web.Response:
    trees = page.domains.trees
    newest = trees.resolve(page.caller, page.query("name"))
    rows = page.paged(partial(trees.list_versions, page.caller, newest.name))
    return page.render("versions", newest=newest, rows=rows)


@routes.get("/w/{workspace}/tensors")
@view
def _tensors(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    outline = page.domains.trees.outline(version)
    numbers, find = _leaf_order(outline, page.query("sort") == "read"), _search_text(page)
    if find:
        names = [_name(path).casefold() for path in outline.paths]
        numbers = [number for number in numbers if find in names[number]]
    rows = page.sliced(numbers)
    tensors = [leaf.tensor for leaf in outline.manifest.leaves if leaf.HasField("tensor")]
    metadata = json.loads(version.metadata_json or "{}")
    return page.render(
        "tensors",
        version=version,
        rows=rows,
        leaves=[_leaf(outline, number) for number in rows.shown],
        tensor_count=len(tensors),
        value_count=sum(math.prod(tensor.shape) for tensor in tensors),
        dtypes=[name for name, _ in Counter(tensor.dtype for tensor in tensors).most_common()],
        metadata={key: _shown(value) for key, value in metadata.items()},
    )


@routes.get("/w/{workspace}/stats")
@view
def _stats(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    found = list(page.domains.programs.stats(page.caller, version.ref, wanted=page.waiting))
    find = _search_text(page)
    shown = [each for each in found if find in _name(each.path).casefold()]
    if page.query("sort") == "norm":
        shown.sort(key=lambda each: -each.norm)
    else:
        shown.sort(key=lambda each: not (each.nan_count or each.inf_count))
    return page.render(
        "stats",
        version=version,
        rows=page.sliced(shown),
        name=_name,
        tensor_count=len(found),
        nonfinite_count=sum(bool(each.nan_count or each.inf_count) for each in found),
        share=partial(_share, _largest([each.norm for each in found])),
    )


@routes.get("/w/{workspace}/diff")
@view
def _diff(page: PageRequest) -> web.Response:
    trees, caller = page.domains.trees, page.caller
    after = trees.resolve(caller, page.query("ref"))
    if not page.query("against").strip():
        return page.render("diff", version=after, before=None)
    before = trees.resolve(caller, page.query("against").strip())
    found = list(page.domains.programs.diff(caller, before.ref, after.ref, wanted=page.waiting))
    find = _search_text(page)
    shown = [each for each in found if find in _name(each.path).casefold()]
    shown.sort(key=lambda each: (not each.nonfinite_count, -(each.relative_norm or 0)))
    return page.render(
        "diff",
        version=after,
        before=before,
        rows=page.sliced(shown),
        name=_name,
        counts=Counter(each.status for each in found),
        share=partial(_share, _largest([each.relative_norm or 0 for each in found])),
    )


def _search_text(page: PageRequest) -> str:
    return page.query("find").strip().casefold()


def _leaf_order(outline: Outline, as_read: bool) -> list[int]:
    """Return the tensors' leaf numbers, and then the other leaves'."""
    numbers = table_leaves(outline)
    if as_read:
        try:
            numbers = [numbers[row] for row in table_of(outline).read_order()]
        except InvalidInput as error:
            raise InvalidInput(f"this tree has no read order: {error}") from None
    leaves = enumerate(outline.manifest.leaves)
    return [*numbers, *(number for number, leaf in leaves if not leaf.HasField("tensor"))]


def _leaf(outline: Outline, number: int) -> _Leaf:
    name, leaf = _name(outline.paths[number]), outline.manifest.leaves[number]
    if not leaf.HasField("tensor"):
        return _Leaf(name, value=describe_leaf(leaf))
    dtype, shape = leaf.tensor.dtype, tuple(leaf.tensor.shape)
    return _Leaf(name, dtype, shape, dtype_named(dtype).size_bytes(shape))


def _name(path: Path) -> str:
    """A weights file's names are shown as the file has them."""
    return path[0] if len(path) == 1 and isinstance(path[0], str) else format_path(path)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _largest(values: Sequence[float]) -> float:
    return max(filter(math.isfinite, values), default=0)


def _share(largest: float, value: float) -> float:
    """Return the length of a value's bar, from 0 to 1."""
    return round(min(1, value / largest), 3) if largest and value > 0 else 0
