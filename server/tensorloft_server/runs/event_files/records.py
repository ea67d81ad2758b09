"""Finding and checking the records of an event file, most of them in bulk.

A record is a 64-bit length, its checksum, the payload and its checksum, all little-endian. A
checksum is CRC-32C, rotated and offset.
"""

import functools
import re
import struct
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
from google_crc32c import extend as extend_crc32c
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from tensorloft._core.limits import EVENT_RECORD_BYTES, MIB
from tensorloft._values.blocks import View

HEADER_BYTES: Final = 12
_FRAME_BYTES: Final = 16
_HEADER: Final = struct.Struct("<QI")
_OFFSET: Final = 0xA282EAD8
# Longer records are few for their bytes, so they are taken one by one.
_SHORT_BYTES: Final = 1 << 14
_LONG_BYTES: Final = MIB
_SCANNED_BYTES: Final = 32 * MIB
_BLOCK_BYTES: Final = MIB // 4  # Small enough to stay in the processor's cache.
_LEAST_IN_BULK: Final = 16
# The top of any length below 4 GiB.
_END_OF_LENGTH: Final = re.compile(rb"[^\0](?=\0\0\0\0)")


class Damage(NamedTuple):
    """Where a file has bytes that gave no points, and why."""

    offset: int
    reason: str


class Table(NamedTuple):
    """Sound records of one length: where each begins, and its payload as a row."""

    offsets: NDArray[np.intp]
    payloads: NDArray[np.uint8]


@dataclass(frozen=True)
class Records:
    """What a part of a file holds. Offsets count from the start of the part."""

    tables: list[Table]
    singles: list[tuple[int, View]]
    """The other sound records, each with its offset. Only a long one is a view, and no copy."""
    damage: list[Damage]
    used_bytes: int
    """Where the next part must start."""
    wanted_bytes: int
    """The length of the record that starts there, if its header has come."""
    unreadable_end: Damage | None


def read_records(data: bytes, more_follows: bool = False) -> Records:
    """Split `data`, which starts where a record should.

    Args:
        more_follows: Skip bytes at the end that start no record, rather than leave them.
    """
    starts, lengths = _short_records(data)
    # Each of these is not followed at once by another, and so ends a chain.
    breaks = np.flatnonzero(
        np.append(starts[:-1] + lengths[:-1] + _FRAME_BYTES != starts[1:], True)
    )
    chained = np.zeros(len(starts), bool)
    singles, damage = [], []
    at, wanted_bytes, unreadable_end = 0, 0, None
    while at + HEADER_BYTES <= len(data):
        first = int(starts.searchsorted(at))
        if first < len(starts) and starts[first] == at:
            last = breaks[breaks.searchsorted(first)]
            chained[first:last] = True
            at = int(starts[last])
        length = _length_at(data, at)
        if length is None or length > EVENT_RECORD_BYTES.maximum:
            lost = Damage(at, _header_fault(length))
            following = _next_record(data, at + 1, len(data))
            if following is None and not (more_follows and at == 0):
                unreadable_end = lost
                break
            damage.append(lost)
            at = len(data) - HEADER_BYTES + 1 if following is None else following
            continue
        end = at + length + _FRAME_BYTES
        if end > len(data):
            wanted_bytes = end - at
            break
        payload = (memoryview(data) if length >= _LONG_BYTES else data)[at + HEADER_BYTES : end - 4]
        if _masked(_crc_of(payload)) == int.from_bytes(data[end - 4 : end], "little"):
            singles.append((at, payload))
            at = end
        else:
            damage.append(_bad_payload(at))
            # If its writer died in it and another carried on, records start inside it.
            at = _next_record(data, at + HEADER_BYTES, end) or end
    tables = []
    for offsets, rows in _by_length(data, starts[chained], lengths[chained]):
        sound = _sound(rows)
        if not sound.all():
            damage += map(_bad_payload, offsets[~sound].tolist())
            offsets, rows = offsets[sound], rows[sound]
        tables.append(Table(offsets, rows[:, :-4]))
    return Records(tables, singles, sorted(damage), at, wanted_bytes, unreadable_end)


def _crc_of(payload: View) -> int:
    if isinstance(payload, bytes):
        return int(crc32c(payload))
    crc = 0
    for at in range(0, len(payload), _BLOCK_BYTES):  # The library takes no view.
        crc = extend_crc32c(crc, bytes(payload[at : at + _BLOCK_BYTES]))
    return crc


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + _OFFSET) & 0xFFFFFFFF


def _length_at(data: bytes, at: int) -> int | None:
    length, expected = _HEADER.unpack_from(data, at)
    return length if _masked(crc32c(data[at : at + 8])) == expected else None


def _next_record(data: bytes, start: int, stop: int) -> int | None:
    for top in _END_OF_LENGTH.finditer(data, start, stop + 8):
        for at in range(max(start, top.start() - 3), min(stop, top.end())):
            if at + HEADER_BYTES <= len(data) and _length_at(data, at) is not None:
                return at
    return None


def _header_fault(length: int | None) -> str:
    if length is None:
        return "no record starts here"
    limit = EVENT_RECORD_BYTES
    return f"a record of {length:,} bytes is past the limit on {limit.what}, {limit.maximum:,}"


def _bad_payload(at: int) -> Damage:
    return Damage(at, "the record fails its checksum")


@functools.cache
def _header_checksums() -> NDArray[np.uint32]:
    crcs = [crc32c(length.to_bytes(8, "little")) for length in range(_SHORT_BYTES)]
    checksums: NDArray[np.uint32] = _masked(np.array(crcs, np.uint32))
    return checksums


def _at_every_byte(data: bytes, dtype: str) -> NDArray[Any]:
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    return np.ndarray((count,), dtype, data, strides=(1,))


def _short_records(data: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the offset and length of what looks like a whole short record, even inside another.

    A few lengths are missed, which only sends their records the slow way.
    """
    found = [np.empty((2, 0), np.intp)]
    every, headers = np.frombuffer(data, np.uint8), _at_every_byte(data, f"V{HEADER_BYTES}")
    last = len(data) - _FRAME_BYTES
    # Only a long record makes a part longer than this, and that record comes first.
    for block in range(max(0, len(data) - _SCANNED_BYTES), last, _BLOCK_BYTES):
        zero = every[block : min(block + _BLOCK_BYTES, last) + 9] == 0
        pair = zero[:-1] & zero[1:]
        shaped = pair[2:-5] & pair[4:-3] & pair[6:-1] & ~zero[:-8]
        # The byte before a one-byte length looks like the start of a two-byte one.
        starts = np.flatnonzero(shaped[:-1] > shaped[1:]) + block
        lengths, _, checksums = headers[starts].view("<u4").reshape(-1, 3).T
        sound = _header_checksums().take(lengths, mode="clip") == checksums
        sound &= (lengths < _SHORT_BYTES) & (starts + lengths <= last)
        found.append(np.stack([starts[sound], lengths[sound]]))
    starts, lengths = np.concatenate(found, axis=1)
    return starts, lengths


def _by_length(data: bytes, starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> list[Table]:
    """Group records by length. Each row is a copy of a payload and its checksum."""
    if not len(starts):
        return []
    order = np.argsort(lengths.astype(np.uint16), kind="stable")
    groups = []
    for members in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        offsets = starts[members]
        rows = _at_every_byte(data, f"V{lengths[members[0]] + 4}")[offsets + HEADER_BYTES]
        groups.append(Table(offsets, rows.view(np.uint8).reshape(len(rows), -1)))
    return groups


def _sound(rows: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Say which rows' payloads match their checksums, which this overwrites."""
    crcs = rows[:, -4:].view("<u4")[:, 0]
    rotated = crcs - np.uint32(_OFFSET)
    crcs[:] = rotated >> 17 | rotated << 15
    # Any payload that is followed by its own plain CRC moves a running CRC in the same way as any
    # other of its length. So all are sound if together they give the CRC of as many blank ones.
    blank = bytes(rows.shape[1] - 4)
    blank += crc32c(blank).to_bytes(4, "little")
    if len(rows) >= _LEAST_IN_BULK and crc32c(rows.tobytes()) == crc32c(blank * len(rows)):
        return np.ones(len(rows), bool)
    residue = crc32c(blank)
    return np.array([crc32c(row.tobytes()) == residue for row in rows])
