"""Pages of trees: their versions, tensors, statistics and differences."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, NotFound, wire_error
from tensorloft._values.statistics import LeafDiff
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Path, dotted, format_path
from tensorloft._values.table import table_leaves, table_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.weights.export import origin_metadata
from tensorloft._values.weights.models import version_files
from tensorloft_server.programs.differences import CHANGES, change_of
from tensorloft_server.programs.scans import describe_leaf
from tensorloft_server.trees.versions import StoredVersion
from tensorloft_server.web.console.page_requests import PAGE_ROWS, PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_LONGEST_LIST: Final = 1000
_FILES_NAMED: Final = 12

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
    number: int = 0


@routes.get("/w/{workspace}/trees")
@view
def _list(page: PageRequest) -> web.Response:
    browser, prefix = page.browsers.trees, page.query("prefix").strip()
    names = browser.names(page.caller, page.search_text)
    rows = page.sliced([name for name in names if name.startswith(prefix)])
    return page.render("trees", rows=rows, newest=browser.newest(page.caller, rows.shown))


@routes.get("/w/{workspace}/versions")
@view
def _versions(page: PageRequest) -> web.Response:
    browser, caller = page.browsers.trees, page.caller
    newest = page.domains.trees.resolve(caller, page.query("name"))
    name, found, start, errors = newest.name, None, None, {}
    if wanted := page.query("at").strip().lstrip("@").replace(",", ""):
        if not re.fullmatch("-?[0-9]{1,19}", wanted):
            errors["at"] = "enter a whole number"
        elif found := browser.nearest(caller, name, int(wanted), page.query("by") == "step"):
            start = browser.count(caller, name, after_number=found.number)
        else:
            errors["at"] = "no version of this tree has a step"
    total = browser.count(caller, name)
    rows = page.positioned(
        lambda first, size: (browser.page(caller, name, first, size), total), PAGE_ROWS, start
    )
    return page.render(
        "versions",
        400 if errors else 200,
        errors=errors,
        newest=newest,
        rows=rows,
        found=found,
        abandoned=browser.abandoned(rows.shown),
        parents=browser.parents(caller, rows.shown),
        nonfinite=page.browsers.nonfinite.among(caller, rows.shown),
    )


@routes.get("/w/{workspace}/files")
@view
def _files(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    files = version_files(page.domains.trees.outline(version), version.ref)
    sizes = {path: file.size_bytes for path, file in files.items()}
    rows = page.sliced([each for each in sizes.items() if page.search_text in each[0].casefold()])
    return version_page(page, "files", version, rows=rows)


@routes.get("/w/{workspace}/tensors")
@view
def _tensors(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    outline = page.domains.trees.outline(version)
    numbers, find = _leaf_order(outline, page.query("sort") == "read"), page.search_text
    if find:
        names = [_name(path).casefold() for path in outline.paths]
        numbers = [number for number in numbers if find in names[number]]
    rows = page.sliced(numbers)
    tensors = [leaf.tensor for leaf in outline.manifest.leaves if leaf.HasField("tensor")]
    metadata = json.loads(version.metadata_json or "{}")
    return version_page(
        page,
        "tensors",
        version,
        rows=rows,
        leaves=[_leaf(outline, number) for number in rows.shown],
        tensor_count=len(tensors),
        value_count=sum(math.prod(tensor.shape) for tensor in tensors),
        dtypes=[name for name, _ in Counter(tensor.dtype for tensor in tensors).most_common()],
        metadata={key: _shown(value) for key, value in metadata.items()},
        file_metadata=_file_metadata(outline, version.ref),
    )


@routes.post("/w/{workspace}/projector")
@view
def _open_projector(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.form.get("ref", ""))
    paths, number = (
        page.domains.trees.outline(version).paths,
        whole_number(page.form.get("leaf", "")),
    )
    if number >= len(paths):
        raise NotFound(
            f"{version.ref} has no leaf {number}; choose a tensor from the version's table"
        )
    return page.redirect(
        page.domains.boards.open_projector(page.caller, version.ref, paths[number])
    )


@routes.get("/w/{workspace}/stats")
@view
def _stats(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    found = list(page.domains.programs.stats(page.caller, version.ref, wanted=page.waiting))
    find = page.search_text
    shown = [each for each in found if find in _name(each.path).casefold()]
    if page.query("sort") == "norm":
        shown.sort(key=lambda each: -each.norm)
    else:
        shown.sort(key=lambda each: not (each.nan_count or each.inf_count))
    return version_page(
        page,
        "stats",
        version,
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
    before, errors = None, {}
    if against := page.query("against").strip():
        try:
            is_bare = against.startswith("@")
            before = trees.resolve(caller, after.name + against if is_bare else against)
        except (InvalidInput, NotFound) as error:
            errors["against"] = error
    if before is None:
        status = wire_error(errors["against"]).http_status if errors else 200
        suggested = page.browsers.trees.neighbour(caller, after)
        return version_page(
            page, "diff", after, status, before=None, suggested=suggested, errors=errors
        )
    found = page.domains.programs.diff(caller, before.ref, after.ref, wanted=page.waiting)
    find = page.search_text
    shown = [each for each in found if any(find in name.casefold() for name in _spellings(each))]
    changes = Counter(change_of(each) for each in found if not each.file)
    files = [each.file for each in found if each.file]
    return version_page(
        page,
        "diff",
        after,
        change=change_of,
        before=before,
        rows=page.sliced(shown),
        name=_name,
        differs=bool(found),
        counts={change: changes[change] for change in CHANGES if change in changes},
        files=files[:_FILES_NAMED],
        file_change_count=len(files),
        nonfinite_counts=[
            (before, sum(bool(each.nonfinite_before_count) for each in found)),
            (after, sum(bool(each.nonfinite_after_count) for each in found)),
        ],
        share=partial(_share, _largest([each.relative_norm or 0 for each in found])),
    )


def version_page(
    page: PageRequest, template: str, version: StoredVersion, status: int = 200, **values: object
) -> web.Response:
    """Render a tab of `version.html`."""
    manifest, trial = page.domains.trees.outline(version).manifest, None
    if version.trial_id:
        trial = next(
            iter(page.domains.runs.trials_of(version.workspace_id, (), [version.trial_id])), None
        )
    return page.render(
        template,
        status,
        version=version,
        trial=trial,
        has_files=bool(manifest.folder.files) or manifest.folder.adds_weights,
        has_tensors=any(leaf.HasField("tensor") for leaf in manifest.leaves),
        **values,
    )


def _spellings(diff: LeafDiff) -> list[str]:
    """A tensor is found by the name that is shown, and by the one that findings give it."""
    return [diff.file] if diff.file else [_name(diff.path), dotted(diff.path)]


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
    return _Leaf(name, dtype, shape, dtype_named(dtype).size_bytes(shape), number=number)


def _name(path: Path) -> str:
    """A weights file's names are shown as the file has them."""
    return path[0] if len(path) == 1 and isinstance(path[0], str) else format_path(path)


def _file_metadata(outline: Outline, ref: str) -> dict[str, str]:
    """Return what the pushed file said of itself. A vocabulary is left to the download."""
    try:
        pairs = dict(origin_metadata(outline.manifest.origin, ref))
    except InvalidInput as error:
        return {"Unreadable": str(error)}
    return {
        key: f"a list of {len(value):,} items; see the JSON download"
        if isinstance(value, list) and len(value) > _LONGEST_LIST
        else _shown(value)
        for key, value in pairs.items()
    }


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)


def _largest(values: Sequence[float]) -> float:
    return max(filter(math.isfinite, values), default=0)


def _share(largest: float, value: float) -> float:
    """Return the length of a value's bar, from 0 to 1."""
    return round(min(1, value / largest), 3) if largest and value > 0 else 0
