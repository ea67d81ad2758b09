"""A quicker way to the same JSON. Writing it is most of what a curve costs TensorBoard."""

from typing import Any

import orjson
from google.protobuf import json_format
from tensorboard import plugin_util
from tensorboard.backend import http_util

_stock_respond = http_util.Respond


def install() -> None:
    http_util.Respond = respond
    plugin_util.proto_to_json = _message_to_json


def respond(request: Any, content: Any, content_type: str, *rest: Any, **options: Any) -> Any:
    if content_type == "application/json" and isinstance(content, dict | list):
        content = _encoded(content) or content
    return _stock_respond(request, content, content_type, *rest, **options)


def _message_to_json(message: Any) -> str:
    """Without indentation, which only Python's slow encoder can write."""
    return json_format.MessageToJson(
        message, indent=None, always_print_fields_with_no_presence=True
    )


def _encoded(content: object) -> bytes | None:
    """Return None for whatever TensorBoard would write differently."""
    try:
        data = orjson.dumps(content)
    except TypeError:
        return None
    # A null may stand for NaN or infinity, which TensorBoard spells out.
    return data if data.isascii() and b"null" not in data else None
