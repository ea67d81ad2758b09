"""The values of one `Trial.log` call, sorted into scalars and media."""

from collections.abc import Mapping
from typing import Any

from tensorloft._api.logged_images import as_images, looks_like_images
from tensorloft._api.logged_tables import as_table, is_table
from tensorloft._api.logged_values import as_tag, as_text, flattened, number_in, type_of
from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import LOGGED_VALUE_BYTES
from tensorloft.proto.v1.runs_pb2 import MediaPoint


def as_row(values: Mapping[str, Any]) -> tuple[dict[str, float], list[MediaPoint]]:
    """Return the scalars by tag, and the other values as points that have no step or time yet."""
    scalars, media = {}, []
    for tag, value in flattened(values):
        if value is None:
            continue
        if (number := number_in(value)) is not None:
            scalars[tag] = number
        elif isinstance(value, str):
            media.append(as_point(tag, text=as_text(value)))
        elif is_table(value):
            media.append(as_point(tag, table=as_table(value)))
        elif looks_like_images(value):
            media += [as_point(tag, image=each) for each in as_images(value)]
        else:
            raise InvalidInput(
                f"{tag!r} must be one real number, text, an image or a table, not a "
                f"{type_of(value)}; reduce it, or use log_histogram or log_image. An image's "
                "integers run from 0 to 255, and its floats from 0 to 1"
            )
    return scalars, media


def as_point(tag: str, **value: Any) -> MediaPoint:
    """Return a point with one of its `value` fields set, or raise `LimitExceeded`."""
    point = MediaPoint(tag=as_tag(tag), **value)
    LOGGED_VALUE_BYTES.check(point.ByteSize(), f"the value of {tag[:80]!r}")
    return point
