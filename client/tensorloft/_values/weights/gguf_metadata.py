"""GGUF's key-value pairs. They are kept as the file encoded them, and decoded only when read."""

import io
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any, Final, Self

from tensorloft._core.errors import InvalidInput, LimitExceeded
from tensorloft._core.limits import GGUF_VALUES, HEADER_BYTES, KEY_BYTES, MIB

UINT16: Final = 2
UINT32: Final = 4
INT32: Final = 5
BOOL: Final = 7
STRING: Final = 8
ARRAY: Final = 9
INT64: Final = 11
FLOAT64: Final = 12
_STRUCT_CODES: Final = dict(enumerate("BbHhIif?")) | {10: "Q", INT64: "q", FLOAT64: "d"}
_LENGTH: Final = struct.Struct("<Q")
_MAX_ARRAY_DEPTH: Final = 16
_MAX_NAME_BYTES: Final = 65_535  # By the specification.


class Cursor:
    """Reads a header from the start of a stream, checking each length before it is believed."""

    def __init__(self, stream: IO[bytes], size_bytes: int, subject: str) -> None:
        self.subject = subject
        self.at = 0
        self._stream = stream
        self._size_bytes = size_bytes
        self._data = bytearray()
        self._value_count = 0

    @classmethod
    def over(cls, data: bytes, subject: str) -> Self:
        return cls(io.BytesIO(data), len(data), subject)

    def damaged(self, cause: str) -> InvalidInput:
        return InvalidInput(
            f"{self.subject} is damaged: {cause}; convert it again, or download it again in binary "
            "mode"
        )

    @property
    def too_large(self) -> str:
        """The subject of an exceeded limit, which a wrong length or count exceeds too."""
        return f"{self.subject} is damaged, or its header is too large: it"

    def require(self, end: int) -> None:
        """Have the first `end` bytes at hand, or raise."""
        if end <= len(self._data):
            return
        HEADER_BYTES.check(end, self.too_large)
        if end <= self._size_bytes:
            self._data += self._stream.read(min(end + MIB, HEADER_BYTES.maximum) - len(self._data))
        if end > len(self._data):
            raise InvalidInput(
                f"{self.subject} is damaged or truncated: its header needs at least {end:,} bytes "
                f"and there are {self._size_bytes:,}; download it again"
            )

    def expect_values(self, count: int) -> None:
        self._value_count += count
        GGUF_VALUES.check(self._value_count, self.too_large)

    def skip(self, size_bytes: int) -> int:
        """Step over bytes and return where they start."""
        start = self.at
        self.require(start + size_bytes)
        self.at += size_bytes
        return start

    def bytes_since(self, start: int) -> bytes:
        return bytes(self._data[start : self.at])

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize("<" + code))
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def name(self, noun: str) -> str:
        (size_bytes,) = self.numbers("Q")
        subject = f"the {noun} at byte {self.at:,}"
        if size_bytes > _MAX_NAME_BYTES:
            cause = f"the length of {subject} is past the limit on lengths that GGUF sets"
            raise LimitExceeded(str(self.damaged(cause)))
        raw = self.bytes_since(self.skip(size_bytes))
        if size_bytes > KEY_BYTES.maximum and b"\0" in raw:
            raise self.damaged(f"{subject} is not text")
        KEY_BYTES.check(size_bytes, f"{subject} of {self.subject}")
        try:
            return raw.decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the {noun} {raw[:80]!r} is not UTF-8") from None

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _STRUCT_CODES:
            self.skip(count * struct.calcsize("<" + _STRUCT_CODES[kind]))
        elif kind == STRING:
            self._skip_strings(count)
        elif kind != ARRAY:
            raise self.damaged(f"unknown value type {kind} before byte {self.at:,}")
        elif depth == _MAX_ARRAY_DEPTH:
            raise self.damaged(f"its arrays are nested more than {_MAX_ARRAY_DEPTH} deep")
        else:
            self.expect_values(count)
            for _ in range(count):
                (inner_kind,), (inner_count,) = self.numbers("I"), self.numbers("Q")
                self.skip_values(inner_kind, inner_count, depth + 1)

    def _skip_strings(self, count: int) -> None:
        # A vocabulary has hundreds of thousands, so this loop is most of the time of a parse.
        self.require(self.at + 8 * count)
        at, data, length = self.at, self._data, _LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(data):
                self.require(at + 8)
            at += 8 + length(data, at)[0]
        self.skip(at - self.at)

    def values(self, kind: int, count: int = 1) -> list[Any]:
        """Decode values that `skip_values` has already accepted."""
        if kind in _STRUCT_CODES:
            return list(self.numbers(_STRUCT_CODES[kind], count))
        if kind == ARRAY:
            return [self.values(*self.numbers("I"), *self.numbers("Q")) for _ in range(count)]
        self.require(self._size_bytes)
        texts = []
        for _ in range(count):
            start = self.at + 8
            self.at = start + _LENGTH.unpack_from(self._data, self.at)[0]
            # Some vocabularies have tokens that are only part of a character.
            texts.append(self._data[start : self.at].decode(errors="surrogateescape"))
        return texts


def encode_string(text: str) -> bytes:
    raw = text.encode(errors="replace")
    return _LENGTH.pack(len(raw)) + raw


def _encode_value(kind: int, value: Any) -> bytes:
    if kind == STRING:
        return struct.pack("<I", kind) + encode_string(value)
    return struct.pack("<I" + _STRUCT_CODES[kind], kind, value)


class GgufMetadata(Mapping[str, Any]):
    """The pairs of a header, in its order. Arrays read as lists."""

    def __init__(self, typed_values: Mapping[str, bytes] | None = None) -> None:
        self._typed_values = dict(typed_values or {})

    @classmethod
    def read(cls, cursor: Cursor, count: int) -> Self:
        cursor.expect_values(count)
        typed_values = {}
        for _ in range(count):
            key = cursor.name("key")
            if key in typed_values:
                raise cursor.damaged(f"it has the key {key!r} twice (a duplicate)")
            start = cursor.at
            cursor.skip_values(*cursor.numbers("I"))
            typed_values[key] = cursor.bytes_since(start)
        return cls(typed_values)

    def __getitem__(self, key: str) -> Any:
        cursor = Cursor.over(self._typed_values[key], key)
        return cursor.values(*cursor.numbers("I"))[0]

    def __contains__(self, key: object) -> bool:
        return key in self._typed_values

    def __iter__(self) -> Iterator[str]:
        return iter(self._typed_values)

    def __len__(self) -> int:
        return len(self._typed_values)

    def __repr__(self) -> str:
        return f"<GGUF metadata of {len(self)} pairs>"

    def type_of(self, key: str) -> int:
        return int.from_bytes(self._typed_values[key][:4], "little")

    def with_values(self, pairs: Iterable[tuple[str, int, Any]]) -> Self:
        """Return a copy with more strings or numbers, each given as its key, type and value."""
        added = {key: _encode_value(kind, value) for key, kind, value in pairs}
        return type(self)(self._typed_values | added)

    def without(self, keys: Collection[str]) -> Self:
        return type(self)({key: raw for key, raw in self._typed_values.items() if key not in keys})

    def encode(self) -> bytes:
        return b"".join(encode_string(key) + raw for key, raw in self._typed_values.items())
