"""Blobs as objects in an S3 bucket."""

import logging
import os
import queue
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Final

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from tensorloft._core.errors import InvalidInput, StorageFull, TensorloftError, Unavailable
from tensorloft._core.files import read_pem
from tensorloft._core.limits import MIB
from tensorloft._core.text import trimmed
from tensorloft_server.storage.blobs import BlobInfo, BlobWriter, MissingBlob
from tensorloft_server.storage.s3_parts import Multipart

log = logging.getLogger(__name__)

# S3 takes at most 10,000 parts, each but the last of 5 MiB to 5 GiB. The rest is slack for a
# blob that outgrows its hint.
_PLANNED_PARTS: Final = 9_000
_LEAST_PART_BYTES: Final = 8 * MIB
_IN_FLIGHT_BYTES: Final = 32 * MIB
# A read is many short requests, so a slow reader holds no connection and a retry repeats little.
_RANGE_BYTES: Final = 8 * MIB
_BUCKET: Final = re.compile(r"[a-z0-9][a-z0-9._-]*")
_CONFIG_VARIABLES: Final = {
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
}
# What Ceph, MinIO and others answer when they have no room. Amazon's own S3 has no end.
_FULL: Final = re.compile(r"507 Insufficient Storage|Quota\w*Exceeded")


class S3Blobs:
    """A `BlobStore` at `s3://BUCKET/PREFIX`, configured by the usual `AWS_*` variables.

    `public_endpoint` is the same service as clients reach it, which signed URLs then name.
    """

    def __init__(self, url: str, public_endpoint: str | None = None) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise InvalidInput(f"{url!r} names no bucket; write s3://BUCKET/PREFIX in lower case")
        config = _environment()
        self._store = self._signer = _connect(bucket, prefix, config)
        if public_endpoint:
            self._signer = _connect(bucket, prefix, {**config, "endpoint": public_endpoint})
        self._prefix = prefix.strip("/")
        # obstore does not give out the keys that it gets for a role, so those sign no parts.
        self.takes_parts = "secret_access_key" in config
        self._multipart = Multipart(
            config.get("secret_access_key", ""), trimmed(os.environ.get("AWS_CA_BUNDLE"))
        )

    @contextmanager
    def create(self, key: str, size_bytes: int | None = None) -> Iterator[BlobWriter]:
        upload = _Upload(self._store, key, part_bytes(size_bytes))
        try:
            yield upload
            upload.finish()
        finally:
            upload.close()

    def begin_parts(self, key: str) -> str:
        with _typed_errors():
            return self._multipart.begin(self._own_url(key))

    def write_part(
        self, key: str, handle: str, number: int, place: range, chunks: Iterable[memoryview]
    ) -> str:
        with _typed_errors(key):
            return self._multipart.put(self._own_url(key), handle, number, len(place), chunks)

    def part_url(self, key: str, handle: str, number: int, lifetime_s: int) -> str:
        return self._multipart.part_url(self.signed_url(key, lifetime_s), handle, number)

    def finish_parts(self, key: str, handle: str, size_bytes: int, receipts: Sequence[str]) -> None:
        with _typed_errors(key):
            self._multipart.complete(self._own_url(key), handle, receipts)
            if obstore.head(self._store, key)["size"] != size_bytes:
                raise MissingBlob(key)

    def read(self, key: str, offset: int, size_bytes: int, chunk_bytes: int) -> Iterator[bytes]:
        end = offset + size_bytes
        step = max(1, _RANGE_BYTES // chunk_bytes) * chunk_bytes
        for start in range(offset, end, step):
            wanted = min(step, end - start)
            data = self._range(key, start, wanted)
            for at in range(0, len(data), chunk_bytes):
                yield bytes(data[at : at + chunk_bytes])
            if len(data) < wanted:
                return

    def delete(self, key: str) -> None:
        with suppress(MissingBlob), _typed_errors(key):
            obstore.delete(self._store, key)
        if self.takes_parts:  # Otherwise, or if the policy forbids this, a lifecycle rule must.
            with suppress(OSError):
                self._multipart.abort_all(self._own_url(key), f"{self._prefix}/{key}".lstrip("/"))

    def list(self, prefix: str) -> Iterator[BlobInfo]:
        with _typed_errors():
            for page in obstore.list(self._store, prefix.strip("/") or None, chunk_size=1000):
                yield from (BlobInfo(each["path"], each["size"]) for each in page)

    def local_path(self, key: str) -> None:
        return None

    def signed_url(self, key: str, lifetime_s: int) -> str:
        with _typed_errors():
            return obstore.sign(self._signer, "GET", key, timedelta(seconds=lifetime_s))

    def free_bytes(self) -> None:
        return None

    def _own_url(self, key: str) -> str:
        return obstore.sign(self._store, "GET", key, timedelta(minutes=15))

    def _range(self, key: str, start: int, size_bytes: int) -> memoryview:
        with _typed_errors(key):
            try:
                return memoryview(
                    obstore.get_range(self._store, key, start=start, length=size_bytes)
                )
            except BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
        return memoryview(b"")


def part_bytes(size_bytes: int | None) -> int:
    """Return the size of the parts in which a blob of about `size_bytes` is sent."""
    return max(_LEAST_PART_BYTES, -(-(size_bytes or 0) // (_PLANNED_PARTS * MIB)) * MIB)


class _Abandoned(Exception):
    """Raised into obstore's reading of parts, so that it aborts the upload."""


class _Upload:
    """One request for a small blob; for a large one, parts that go while the next is written.

    obstore aborts a multipart upload only when it pulls the bytes itself, hence the thread.
    """

    def __init__(self, store: S3Store, key: str, part_bytes: int) -> None:
        self._store = store
        self._key = key
        self._part_bytes = part_bytes
        self._buffer = bytearray()
        self._parts: queue.Queue[bytearray | _Abandoned | None] = queue.Queue(1)
        self._thread = ThreadPoolExecutor(1, "s3")
        self._sending: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if len(self._buffer) == self._part_bytes:
                self._queue_part(self._buffer)
                self._buffer = bytearray()
            room = self._part_bytes - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]

    def finish(self) -> None:
        if self._sending is None:
            with _typed_errors():
                obstore.put(self._store, self._key, bytes(self._buffer), use_multipart=False)
            return
        self._queue_part(self._buffer)
        self._queue_part(None)
        self._sending.result()

    def close(self) -> None:
        """Abort the upload unless it has ended."""
        if self._sending and not self._sending.done():
            with suppress(TensorloftError, _Abandoned):
                self._queue_part(_Abandoned())
        self._thread.shutdown()

    def _queue_part(self, part: bytearray | _Abandoned | None) -> None:
        self._sending = self._sending or self._thread.submit(self._send)
        while not self._sending.done():
            with suppress(queue.Full):
                return self._parts.put(part, timeout=0.1)
        return self._sending.result()

    def _send(self) -> None:
        with _typed_errors():
            obstore.put(
                self._store,
                self._key,
                self._written_parts(),
                chunk_size=self._part_bytes,
                max_concurrency=max(2, _IN_FLIGHT_BYTES // self._part_bytes),
            )

    def _written_parts(self) -> Iterator[bytearray]:
        while (part := self._parts.get()) is not None:
            if isinstance(part, _Abandoned):
                raise part
            yield part


def _environment() -> dict[str, str]:
    """obstore reads the variables itself, but would keep the line end of a Windows env file."""
    found = {
        setting: next(filter(None, (trimmed(os.environ.get(name)) for name in names)), "")
        for setting, names in _CONFIG_VARIABLES.items()
    }
    return {setting: value for setting, value in found.items() if value}


def _connect(bucket: str, prefix: str, config: dict[str, Any]) -> S3Store:
    endpoint = config.get("endpoint", "https://").lower()
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidInput(f"the S3 endpoint {endpoint!r} must begin with http:// or https://")
    options: Any = {"allow_http": endpoint.startswith("http://"), "timeout": "60s"}
    try:
        if authority := trimmed(os.environ.get("AWS_CA_BUNDLE")):
            options["root_certificate"] = read_pem(Path(authority))
        return S3Store(
            bucket,
            prefix=prefix.strip("/") or None,
            client_options=options,
            # Brief, since the client retries too, and can try another replica.
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=30)},
            **config,
        )
    except (BaseError, OSError, ValueError) as error:
        raise InvalidInput(
            f"cannot use S3 as --blobs and the AWS_* variables describe it: {_summary(error)}"
        ) from None


@contextmanager
def _typed_errors(key: str | None = None) -> Iterator[None]:
    """With `key`, the absence of that object is `MissingBlob`."""
    try:
        yield
    except (BaseError, OSError) as error:
        text = _summary(error)
        if key and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in text:
            raise MissingBlob(key) from None
        log.warning("S3 error: %s", text)
        if _FULL.search(text):
            raise StorageFull(
                "the server's bucket is full; delete versions and run `tensorloft gc`, or add space"
            ) from error
        if "NoSuchBucket" in text:
            remedy = "it does not exist; create it"
        elif isinstance(error, PermissionDeniedError | UnauthenticatedError):
            remedy = "access was refused; check the server's AWS_* variables and their policy"
        else:
            remedy = "try again, and see the server's log"
        raise Unavailable(f"the server cannot use its bucket: {remedy}") from error


def _summary(error: Exception) -> str:
    """obstore follows its message with a dump of the Rust error."""
    return " ".join(str(error).partition("\n\nDebug source:")[0].split())
