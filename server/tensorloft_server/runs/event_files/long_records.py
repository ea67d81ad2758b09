"""Parsing a long event without copying its bulk, as protobuf would two or three times.

Each long field gives way to a short token before protobuf sees the event, and what comes out is
then pointed back at the record.
"""

import codecs
import secrets
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeAlias, cast

from tensorboard.compat.proto.tensor_pb2 import TensorProto

from tensorloft._values.blocks import View
from tensorloft_server.contents.values import in_chunks
from tensorloft_server.runs.event_files.layouts import fields
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.series.summaries import Datum

_LONG_FIELD_BYTES: Final = 256
_MOST_FIELDS: Final = 1 << 20
_TOKEN_BYTES: Final = 16
_DELIMITED: Final = 2
_TENSOR_CONTENT: Final = 4

_Rule: TypeAlias = Callable[[memoryview], bytes]
"""Gives what stands in for the value of a long field."""


class LongEvent:
    """An event in a form that is cheap to parse, and the fields that were taken out of it."""

    def __init__(self, payload: memoryview) -> None:
        self._taken: dict[bytes, memoryview] = {}
        self._field_count = 0
        self.shortened: View = payload
        second = self._message({2: self._token})
        fourth = self._message({4: self._token})
        # By the numbers of the fields: `image`, `audio` and `tensor` of a summary's value,
        value = self._message({4: fourth, 6: fourth, 8: self._tensor})
        # and `graph_def`, `summary`, `tagged_run_metadata` and `meta_graph_def` of the event,
        event = {4: self._token, 5: self._message({1: value}), 8: second, 9: self._token}
        # and the texts of its `log_message` and `session_log`.
        event |= {6: self._message({2: _unread}), 7: self._message({2: _unread, 3: _unread})}
        try:
            self.shortened = self._message(event)(payload)
        except (LookupError, ValueError):  # Protobuf shall judge it as it is.
            self._taken.clear()

    def restored(self, datum: Datum) -> Datum:
        """Return a datum of the shortened event as the whole event has it."""
        if isinstance(datum.value, float) or not self._taken:
            return datum
        parts = cast(Sequence[bytes], datum.value)
        if datum.key.kind == SeriesKind.TENSOR:
            token = TensorProto.FromString(parts[0]).tensor_content
            return datum._replace(value=[self._taken.get(token, parts[0])])
        return datum._replace(value=[self._taken.get(bytes(each), each) for each in parts])

    def _token(self, value: memoryview) -> bytes:
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._taken[token] = value
        return token

    def _tensor(self, tensor: memoryview) -> bytes:
        """A tensor series keeps all of it, and a blob series each of its `string_val`."""
        rules = {_TENSOR_CONTENT: _numbers(1), 5: _numbers(4), 6: _numbers(8), 8: self._token}
        return self._message(rules)(tensor) + _field(_TENSOR_CONTENT, self._token(tensor))

    def _message(self, rules: Mapping[int, _Rule]) -> _Rule:
        def shorten(message: memoryview) -> bytes:
            parts: list[View] = []
            kept_from = field_start = 0
            for key, span in fields(message, slice(0, len(message))):
                self._field_count += 1
                if self._field_count > _MOST_FIELDS:
                    raise ValueError("too many fields to walk")
                rule = rules.get(key >> 3) if key & 7 == _DELIMITED else None
                if rule and span.stop - span.start >= _LONG_FIELD_BYTES:
                    parts += message[kept_from:field_start], _field(key >> 3, rule(message[span]))
                    kept_from = span.stop
                field_start = span.stop
            return b"".join([*parts, message[kept_from:]])

        return shorten


def _numbers(width: int) -> _Rule:
    """Leave packed numbers out, but for a broken last one, which protobuf then refuses."""
    return lambda packed: bytes(len(packed) % width)


def _unread(text: memoryview) -> bytes:
    """Leave out a text that nothing reads. Raises `ValueError` unless it is UTF-8."""
    deque(codecs.iterdecode(map(bytes, in_chunks(text)), "utf-8"), 0)
    return b""


def _field(number: int, value: bytes) -> bytes:
    header, size = bytearray([number << 3 | _DELIMITED]), len(value)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join([header, bytes([size]), value])
