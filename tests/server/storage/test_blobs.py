"""What every `BlobStore` promises, and then what only S3 has to get right."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorloft import InvalidInput, Unavailable
from tensorloft._core.limits import GIB, MIB, TENSOR_BYTES
from tensorloft_server.storage.blobs import BlobInfo, MissingBlob
from tensorloft_server.storage.s3 import S3Blobs, part_bytes
from tensorloft_server.storage.store import open_blobs
from tests.support.services import fetch

LARGE = random.Random(0).randbytes(17 * MIB + 5)


@pytest.fixture(params=["folder", "s3"])
def blobs(request, tmp_path):
    location = request.getfixturevalue("s3").new_prefix() if request.param == "s3" else None
    return open_blobs(tmp_path, location)


def put(blobs, key, data, write_bytes=3 * MIB + 1):
    with blobs.create(key, len(data)) as writer:
        for start in range(0, len(data), write_bytes):
            writer.write(memoryview(data)[start : start + write_bytes])


def whole(blobs, key):
    return b"".join(blobs.read(key, 0, GIB, MIB))


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 8 * MIB + 1, 16 * MIB, len(LARGE)])
def test_a_blob_comes_back_as_written(blobs, size):
    put(blobs, "packs/a", LARGE[:size])
    assert whole(blobs, "packs/a") == LARGE[:size]
    assert list(blobs.list("packs")) == [BlobInfo("packs/a", size)]


def test_a_range_comes_in_exact_chunks_and_stops_where_the_blob_does(blobs):
    put(blobs, "a", LARGE)
    end = len(LARGE)
    for offset, size, chunk in [
        (0, 0, 10),
        (3, 10, 4),
        (7, 17 * MIB - 9, 1_000_003),
        (1, 12 * MIB, 9 * MIB),
        (end - 3, 100, 2),
        (end, 5, 5),
        (end + 9, 5, 5),
    ]:
        wanted = LARGE[offset : offset + size]
        expected = [wanted[at : at + chunk] for at in range(0, len(wanted), chunk)]
        assert list(blobs.read("a", offset, size, chunk)) == expected


def test_a_writer_may_reuse_its_buffer(blobs):
    buffer = bytearray(9 * MIB)
    with blobs.create("a") as writer:
        for value in b"xyz":
            buffer[:] = bytes([value]) * len(buffer)
            writer.write(memoryview(buffer))
    assert whole(blobs, "a") == b"".join(bytes([value]) * len(buffer) for value in b"xyz")


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_blob_is_invisible_until_whole_and_for_ever_if_its_writer_fails(blobs, size):
    with pytest.raises(ZeroDivisionError), blobs.create("packs/a") as writer:
        writer.write(LARGE[:size])
        assert list(blobs.list("packs")) == []
        raise ZeroDivisionError
    assert list(blobs.list("packs")) == []
    with pytest.raises(MissingBlob):
        whole(blobs, "packs/a")


def test_deleting_twice_is_deleting_once(blobs):
    put(blobs, "packs/a", b"1")
    blobs.delete("packs/a")
    blobs.delete("packs/a")
    with pytest.raises(MissingBlob):
        whole(blobs, "packs/a")


def test_a_listing_is_of_one_folder_and_passes_the_first_page(blobs):
    keys = {f"packs/{number % 7}/{number}" for number in range(1003)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: put(blobs, key, b"1"), [*keys, "packs-old/1", "store.json"]))
    assert sorted(each.key for each in blobs.list("packs")) == sorted(keys)
    assert len(list(blobs.list("packs/"))) == len(keys)
    assert len(list(blobs.list(""))) == len(keys) + 2
    assert list(blobs.list("nothing")) == []


def test_a_blob_can_be_reached_without_the_store(blobs):
    put(blobs, "packs/a", b"0123456789")
    if path := blobs.local_path("packs/a"):
        assert path.read_bytes() == b"0123456789"
        assert blobs.free_bytes() > 0
    else:
        url = blobs.signed_url("packs/a", 60)
        assert fetch(url, Range="bytes=2-4") == (206, b"234")
        assert fetch(url.partition("?")[0])[0] == 403


@pytest.mark.parametrize("size", [None, 0, 64 * MIB, 80 * GIB, TENSOR_BYTES.maximum])
def test_parts_keep_within_the_limits_of_s3(size):
    assert 5 * MIB <= part_bytes(size) <= 5 * GIB
    assert part_bytes(size) * 10_000 >= (size or 0)


def test_a_failed_writer_leaves_no_parts_in_s3(s3):
    def parts():
        return set((s3.folder / "data/.minio.sys/multipart").rglob("part.1"))

    of_killed_servers = parts()
    with pytest.raises(ZeroDivisionError), S3Blobs(s3.new_prefix()).create("a") as writer:
        while parts() <= of_killed_servers:
            writer.write(LARGE)
        raise ZeroDivisionError
    assert parts() <= of_killed_servers


def test_prefixes_of_one_bucket_are_separate_stores(s3):
    location = s3.new_prefix()
    put(S3Blobs(f"{location}/one/"), "a", b"1")
    assert list(S3Blobs(f"{location}/on").list("")) == []
    assert whole(S3Blobs(f"{location}/one"), "a") == b"1"


def test_a_missing_bucket_is_not_taken_for_missing_blobs(s3):
    blobs = S3Blobs("s3://no-such-bucket/x")
    with pytest.raises(Unavailable, match="does not exist"):
        whole(blobs, "a")
    for data in b"1", LARGE:
        with pytest.raises(Unavailable, match="does not exist"):
            put(blobs, "a", data)


def test_a_wrong_key_is_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Unavailable, match="AWS_"):
        whole(S3Blobs(s3.new_prefix()), "a")


def test_settings_from_a_windows_file_reach_the_same_bucket(s3, monkeypatch, tmp_path):
    location = s3.new_prefix()
    put(S3Blobs(location), "a", b"1")
    for name, value in s3.environment.items():
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.setenv(name, f"\ufeff{value} \r")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.endpoint.upper()}/\r")
    assert whole(open_blobs(tmp_path, f" S3{location[2:]}/\r"), "a") == b"1"


def test_an_endpoint_needs_its_scheme(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"127.0.0.1:{s3.port}")
    with pytest.raises(InvalidInput, match="must begin with http"):
        S3Blobs(s3.new_prefix())


def test_signed_urls_name_the_public_endpoint(s3):
    blobs = S3Blobs(s3.new_prefix(), f"http://localhost:{s3.port}")
    put(blobs, "a", b"1")
    url = blobs.signed_url("a", 60)
    assert url.startswith("http://localhost:")
    assert fetch(url) == (200, b"1")
