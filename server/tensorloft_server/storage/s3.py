"""Blobs as objects in an S3 bucket."""

import logging
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Final

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tensorloft._core.errors import InvalidInput, TensorloftError, Unavailable
from tensorloft._core.files import read_pem
from tensorloft._core.limits import KIB, MIB
from tensorloft._core.text import trimmed
from tensorloft_server.storage import s3_errors
from tensorloft_server.storage.blobs import IS_PROMPT, BlobInfo, BlobWriter, MissingBlob, promptly
from tensorloft_server.storage.s3_http import PATIENT, PROMPT, Patience, Sender
from tensorloft_server.storage.s3_parts import Multipart, Url
from tensorloft_server.storage.s3_writer import PartedWriter

log = logging.getLogger(__name__)

# S3 takes at most 10,000 parts, each but the last of 5 MiB to 5 GiB. The rest is slack for a
# blob that outgrows its hint.
_PLANNED_PARTS: Final = 9_000
_LEAST_PART_BYTES: Final = 8 * MIB
_IN_FLIGHT_BYTES: Final = 32 * MIB
_SMALL_BYTES: Final = 256 * KIB
"""This much is sent within `Patience.silence_s` on any link that is of use."""
# obstore repeats a request under its first signature, which S3 honours for 15 minutes. Sooner
# than this, the kernel ends a connection that takes no bytes for 30 s (TCP_USER_TIMEOUT).
_LONGEST_PART_S: Final = 600
_SAME_WARNING_S: Final = 60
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
_ENCRYPTION_VARIABLES: Final = ("AWS_SERVER_SIDE_ENCRYPTION", "AWS_SSE_")
_READING: Final = "s3:GetObject and s3:ListBucket"
_WRITING: Final = "s3:PutObject"


class S3Blobs:
    """A `BlobStore` at `s3://BUCKET/PREFIX`, configured by the usual `AWS_*` variables.

    `public_endpoint` is the same service as clients reach it, which signed URLs then name.
    Requests have `patience`, except before the bucket has first answered and while it is away.
    """

    def __init__(
        self, url: str, public_endpoint: str | None = None, patience: Patience = PATIENT
    ) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise InvalidInput(f"{url!r} names no bucket; write s3://BUCKET/PREFIX in lower case")
        config = _environment()
        connect = partial(_connect, bucket, prefix)
        self._patient = patience
        self._stores = {each: connect(config, each) for each in (patience, PROMPT)}
        self._slow_store = connect(config, patience._replace(silence_s=_LONGEST_PART_S))
        self._public_store = None
        if public_endpoint:
            self._public_store = connect({**config, "endpoint": public_endpoint}, patience)
        self._prefix = prefix.strip("/")
        self._is_answering = False
        self._last_warning = "", -math.inf
        # obstore does not give out the keys that it gets for a role, so those sign no parts. And
        # only obstore sends the headers that ask for encryption.
        self.takes_parts = "secret_access_key" in config and not any(
            name.startswith(_ENCRYPTION_VARIABLES) for name in os.environ
        )
        sender = Sender(trimmed(os.environ.get("AWS_CA_BUNDLE")))
        self._multipart = Multipart(config.get("secret_access_key", ""), sender, self._patience)

    @contextmanager
    def create(self, key: str, size_bytes: int | None = None) -> Iterator[BlobWriter]:
        each_bytes = part_bytes(size_bytes)
        put_parts = self._put_parts if self.takes_parts else self._put_parts_by_obstore
        writer = PartedWriter(
            each_bytes, partial(self._put, key), partial(put_parts, key, each_bytes)
        )
        try:
            yield writer
            writer.finish()
        finally:
            writer.close()

    def begin_parts(self, key: str) -> str:
        with self._asking(_WRITING):
            return self._multipart.begin(self._own_url(key))

    def write_part(
        self, key: str, handle: str, number: int, place: range, chunks: Iterable[memoryview]
    ) -> str:
        with self._asking(_WRITING, key):
            return self._multipart.relay(self._own_url(key), handle, number, len(place), chunks)

    def part_url(self, key: str, handle: str, number: int, lifetime_s: int) -> str:
        return self._multipart.part_url(self.signed_url(key, lifetime_s), handle, number)

    def finish_parts(self, key: str, handle: str, size_bytes: int, receipts: Sequence[str]) -> None:
        with self._asking(_WRITING, key):
            self._multipart.complete(self._own_url(key), handle, receipts)
        with self._asking(_READING, key):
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
        with suppress(MissingBlob), self._asking("s3:DeleteObject", key):
            obstore.delete(self._store, key)
        if self.takes_parts:  # Otherwise, or if the policy forbids this, a lifecycle rule must.
            with suppress(OSError), promptly():
                self._multipart.abort_all(self._own_url(key), f"{self._prefix}/{key}".lstrip("/"))

    def list(self, prefix: str) -> Iterator[BlobInfo]:
        with self._asking("s3:ListBucket"):
            for page in obstore.list(self._store, prefix.strip("/") or None, chunk_size=1000):
                yield from (BlobInfo(each["path"], each["size"]) for each in page)

    def local_path(self, key: str) -> None:
        return None

    def signed_url(self, key: str, lifetime_s: int) -> str:
        store = self._public_store or self._stores[self._patient]
        try:
            return obstore.sign(store, "GET", key, timedelta(seconds=lifetime_s))
        except (BaseError, OSError) as error:  # A role's keys cannot be had.
            raise self._reported(error, _READING) from None

    def free_bytes(self) -> None:
        return None

    def _patience(self) -> Patience:
        """An outage is waited out by the clients, who can try another replica and hold no slot."""
        return self._patient if self._is_answering and not IS_PROMPT.get() else PROMPT

    @property
    def _store(self) -> S3Store:
        return self._stores[self._patience()]

    def _own_url(self, key: str) -> Url:
        return partial(obstore.sign, self._store, "GET", key, timedelta(minutes=15))

    def _put(self, key: str, data: bytearray) -> None:
        is_small = len(data) <= _SMALL_BYTES
        with self._asking(_WRITING):
            if self.takes_parts and not is_small:
                self._multipart.put_whole(self._own_url(key), data)
            else:
                store = self._store if is_small else self._slow_store
                obstore.put(store, key, bytes(data), use_multipart=False)

    def _put_parts(self, key: str, each_bytes: int, parts: Iterator[bytearray]) -> None:
        url, handle = self._own_url(key), self.begin_parts(key)
        count, sent_bytes = _parts_at_once(each_bytes), 0
        receipts: list[Future[str]] = []
        try:
            with self._asking(_WRITING, key), ThreadPoolExecutor(count, "s3") as threads:
                for number, data in enumerate(parts):
                    receipts.append(threads.submit(self._multipart.put, url, handle, number, data))
                    sent_bytes += len(data)
                    if len(receipts) >= count:
                        receipts[-count].result()
                etags = [each.result() for each in receipts]
            self.finish_parts(key, handle, sent_bytes, etags)
        except BaseException as error:
            with suppress(OSError), promptly():
                self._multipart.abort(url, handle)
            if isinstance(error, MissingBlob):
                raise Unavailable("the bucket has dropped an upload under way; try again") from None
            raise

    def _put_parts_by_obstore(self, key: str, each_bytes: int, parts: Iterator[bytearray]) -> None:
        with self._asking(_WRITING):  # It aborts the upload if `parts` raises.
            obstore.put(
                self._slow_store,
                key,
                parts,
                chunk_size=each_bytes,
                max_concurrency=_parts_at_once(each_bytes),
            )

    def _range(self, key: str, start: int, size_bytes: int) -> memoryview:
        with self._asking(_READING, key):
            try:
                return memoryview(
                    obstore.get_range(self._store, key, start=start, length=size_bytes)
                )
            except BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
        return memoryview(b"")

    @contextmanager
    def _asking(self, action: str, key: str | None = None) -> Iterator[None]:
        """Surround requests that need the permission `action`.

        With `key`, the absence of that object is `MissingBlob`.
        """
        try:
            yield
        except (BaseError, OSError) as error:
            self._is_answering = not s3_errors.is_unanswered(error)
            if key and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                raise MissingBlob(key) from None
            raise self._reported(error, action) from None
        self._is_answering = True

    def _reported(self, error: Exception, action: str) -> TensorloftError:
        """Return the caller's error, and log it with S3's own words unless it just has been."""
        explained, now = s3_errors.explained(error, action), time.monotonic()
        text, warned_at = self._last_warning
        if text != str(explained) or now - warned_at > _SAME_WARNING_S:
            self._last_warning = str(explained), now
            log.warning("%s (%s)", explained, s3_errors.summary(error))
        return explained


def part_bytes(size_bytes: int | None) -> int:
    """Return the size of the parts in which a blob of about `size_bytes` is sent."""
    return max(_LEAST_PART_BYTES, -(-(size_bytes or 0) // (_PLANNED_PARTS * MIB)) * MIB)


def _parts_at_once(each_bytes: int) -> int:
    return max(2, _IN_FLIGHT_BYTES // each_bytes)


def _environment() -> dict[str, str]:
    """obstore reads the variables itself, but would keep the line end of a Windows env file."""
    found = {
        setting: next(filter(None, (trimmed(os.environ.get(name)) for name in names)), "")
        for setting, names in _CONFIG_VARIABLES.items()
    }
    return {setting: value for setting, value in found.items() if value}


def _connect(bucket: str, prefix: str, config: dict[str, Any], patience: Patience) -> S3Store:
    endpoint = config.get("endpoint", "https://").lower()
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidInput(f"the S3 endpoint {endpoint!r} must begin with http:// or https://")
    options: Any = {
        "allow_http": endpoint.startswith("http://"),
        "timeout": "1d",  # It covers the whole of a response, however steadily that comes.
        "read_timeout": timedelta(seconds=patience.silence_s),
    }
    try:
        if authority := trimmed(os.environ.get("AWS_CA_BUNDLE")):
            options["root_certificate"] = read_pem(Path(authority))
        return S3Store(
            bucket,
            prefix=prefix.strip("/") or None,
            client_options=options,
            retry_config={
                "max_retries": patience.tries - 1,
                "retry_timeout": timedelta(seconds=patience.silence_s + patience.total_s),
                "backoff": {
                    "init_backoff": timedelta(seconds=patience.first_pause_s),
                    "max_backoff": timedelta(seconds=patience.longest_pause_s),
                    "base": 3,  # A pause is drawn from up to this many times the last.
                },
            },
            disable_bulk_delete=True,  # Not every service has `POST /?delete`.
            **config,
        )
    except (BaseError, OSError, ValueError) as error:
        raise InvalidInput(
            "cannot use S3 as --blobs and the AWS_* variables describe it: "
            f"{s3_errors.summary(error)}"
        ) from None
