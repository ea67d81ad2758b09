"""What the items of W&B's records hold: numbers, text and media, by their paths of keys."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Final, TypeAlias

from tensorloft._api.logged_rows import as_point
from tensorloft._api.logged_values import as_text, number_in
from tensorloft._api.trackers.tracked_runs import Remarks, image_point, table_point
from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1 import runs_pb2 as pb

Keys: TypeAlias = tuple[str, ...]

_DEEPEST: Final = 32


def keys_of(item: Any) -> Keys:
    return tuple(item.nested_key) or (item.key,)


def value_of(item: Any) -> Any:
    """Return an item's value, or None if it has none that can be read."""
    # Only items of history have the typed fields, and only in newer versions of the package.
    form = item.WhichOneof("value") if "value" in item.DESCRIPTOR.oneofs_by_name else None
    if form and form != "json":
        return None if form == "none" else getattr(item, form)
    text = item.json if form else item.value_json
    try:
        return -0.0 if text == "-0" else json.loads(text)
    except (ValueError, RecursionError):
        return None


def seconds_of(timestamp: Any) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)


def put(tree: dict[str, Any], keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    tree[keys[-1]] = value


def row_of(items: Iterable[Any]) -> dict[Keys, Any]:
    """Return the leaves of some items. A media value, which comes as several, is one dict."""
    tree: dict[str, Any] = {}
    for item in items:
        put(tree, keys_of(item), value_of(item))
    return dict(_leaves(tree, ()))


def _leaves(tree: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and "_type" not in value and len(above) < _DEEPEST:
            yield from _leaves(value, (*above, key))
        elif value is not None:
            yield (*above, key), value


def media_points(tag: str, value: Any, files: Path, remarks: Remarks) -> list[pb.MediaPoint | None]:
    """Convert a value that is no number. What cannot be carried over is counted, and is None."""
    kind = str(value.get("_type")) if isinstance(value, dict) else type(value).__name__
    if kind == "images/separated" and isinstance(names := value.get("filenames"), list):
        captions = value["captions"] if isinstance(value.get("captions"), list) else []
        images = (
            {"_type": "image-file", "path": name, "caption": caption}
            for name, caption in zip(names, chain(captions, repeat(None)), strict=False)
        )
        return [point for each in images for point in media_points(tag, each, files, remarks)]
    try:
        match kind, value:
            case _, str():
                return [as_point(tag, text=as_text(value))]
            case "image-file", {"path": str(name)}:
                remarks.left_out["masks and boxes"] += "masks" in value or "boxes" in value
                return [image_point(tag, files, name, value.get("caption"))]
            case "table-file", {"path": str(name)}:
                return [table_point(tag, files, name)]
            case "histogram", {"values": list(counts)}:
                return [as_point(tag, histogram=_histogram(value, counts))]
        remarks.left_out[f"values of the type {as_text(kind[:40])}"] += 1
    except (InvalidInput, OSError, UnicodeError):
        remarks.left_out["media values that are missing, unreadable or too large"] += 1
    return [None]


def _histogram(value: dict[str, Any], counts: list[Any]) -> pb.MediaPoint.Histogram:
    match value:
        case {"bins": list(bins)}:
            edges = list(map(_finite, bins))
        case {"packedBins": {"min": least, "size": width}}:
            edges = [_finite(_finite(least) + _finite(width) * n) for n in range(len(counts) + 1)]
        case _:
            edges = []
    if not counts or len(edges) != len(counts) + 1 or edges != sorted(edges):
        raise InvalidInput("the histogram's bins do not fit its counts")
    return pb.MediaPoint.Histogram(edges=edges, counts=map(_finite, counts))


def _finite(value: Any) -> float:
    if (number := number_in(value)) is None or not math.isfinite(number):
        raise InvalidInput("the histogram has a value that is not a finite number")
    return number
