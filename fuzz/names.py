"""What people type: refs, durations, sizes and addresses. A ref reads back as it is written."""

from contextlib import suppress

from tensorloft import InvalidInput
from tensorloft._core.refs import Ref
from tensorloft._core.units import duration_s, size_bytes
from tensorloft._transport.credentials import parse_addresses


def seeds() -> list[bytes]:
    refs = [" lab/é run @ 007 ".encode(), b"model@best-1.a", b"model"]
    return [*refs, b"1h 30.5m", b"90", b"1.5 GiB", b"grpcs://[::1]:7/, host:8"]


def check(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    with suppress(InvalidInput):
        assert duration_s(text) >= 0
    with suppress(InvalidInput):
        assert size_bytes(text) >= 0
    with suppress(InvalidInput):
        assert all(parse_addresses(text)[0])
    try:
        ref = Ref.parse(text)
    except InvalidInput:
        return
    assert Ref.parse(str(ref)) == ref
