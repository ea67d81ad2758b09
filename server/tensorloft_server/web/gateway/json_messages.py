"""Messages as Determined's gateway reads and writes them."""

import json
import re
from collections.abc import MutableSequence
from typing import Any, Final, TypeVar

import grpc
from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import Message

from tensorloft._core.errors import InvalidInput, TensorloftError, wire_error
from tensorloft_server.boards.determined.config import plain_values

M = TypeVar("M", bound=Message)

_TIME_KEYS: Final = ("startTime", "endTime", "timestamp")
_TIME: Final = re.compile(r"(.*:\d\d)\.?(\d*)Z")


async def decode(request: web.Request, kind: type[M]) -> M:
    """Read a POST's body, whatever its Content-Type, or else the query; then the path's parts."""
    try:
        if request.method == "POST":
            fields = json.loads((await request.read()).strip() or b"{}")
        else:
            fields = _from_query(request, kind)
        if not isinstance(fields, dict):
            raise InvalidInput("the body must be a JSON object")
        message = json_format.ParseDict(fields, kind(), ignore_unknown_fields=True)
        return json_format.ParseDict(dict(request.match_info), message)
    except (json_format.ParseError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the request is not a valid {kind.__name__}: {error!s:.300}") from None


def encode(message: Message) -> dict[str, Any]:
    """Write defaults out, since `det` requires their keys."""
    fields = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
    _pad_timestamps(fields)
    if "config" in fields:
        fields["config"] = plain_values(fields["config"])
    return fields


def encode_error(error: TensorloftError) -> dict[str, Any]:
    status = grpc.StatusCode[wire_error(error).grpc_status]
    reason = status.name.title().replace("_", "")
    return {"error": {"code": status.value[0], "reason": reason, "error": str(error)}}


def encode_stream_error(error: TensorloftError) -> dict[str, Any]:
    codes = {
        "grpcCode": encode_error(error)["error"]["code"],
        "httpCode": wire_error(error).http_status,
    }
    return {"error": {**codes, "message": str(error)}}


def _from_query(request: web.Request, kind: type[Message]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in kind.DESCRIPTOR.fields:
        texts = [
            text for key, text in request.query.items() if key in (field.name, field.json_name)
        ]
        values: list[Any] = list(texts)
        wrapped = field.message_type and field.message_type.name == "BoolValue"
        if field.type == field.TYPE_BOOL or wrapped:
            values = [{"true": True, "false": False}.get(text.lower(), text) for text in texts]
        if values:
            repeated = isinstance(getattr(kind(), field.name), MutableSequence)
            fields[field.name] = values if repeated else values[-1]
    # Unlike a body, this is parsed strictly, so that a misspelt enum is not taken for its default.
    json_format.ParseDict(fields, kind())
    return fields


def _pad_timestamps(value: Any) -> None:
    """`det` sorts times as text, and protobuf writes 0, 3 or 6 digits of a second as it needs."""
    if isinstance(value, list):
        for item in value:
            _pad_timestamps(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in _TIME_KEYS and (time := _TIME.fullmatch(item)):
                value[key] = f"{time[1]}.{time[2]:0<6}Z"
            _pad_timestamps(item)
