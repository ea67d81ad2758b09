"""Blobs as objects in an S3 bucket.

Every body that is sent, by the server or by a client, has a signed Content-MD5, so the bucket
refuses any other bytes. No ETag is taken for a checksum, as under KMS it is none.
"""

import base64
import hashlib
import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Final

from botocore.exceptions import BotoCoreError, ClientError

from tensorloft._core.errors import InvalidInput, TensorloftError, Unavailable
from tensorloft._core.limits import KIB, MIB
from tensorloft_server.storage import s3_errors
from tensorloft_server.storage.blobs import IS_PROMPT, BlobInfo, BlobWriter, MissingBlob
from tensorloft_server.storage.s3_client import (
    PATIENT,
    PROMPT,
    Encryption,
    Patience,
    new_client,
    new_session,
)
from tensorloft_server.storage.s3_writer import PartedWriter

log = logging.getLogger(__name__)

# S3 takes at most 10,000 parts, each but the last of 5 MiB to 5 GiB. The rest is slack for a
# blob that outgrows its hint.
_PLANNED_PARTS: Final = 9_000
_LEAST_PART_BYTES: Final = 8 * MIB
_SMALL_BYTES: Final = 256 * KIB
"""This much is sent within `Patience.silence_s` on any link that is of use."""
_SAME_WARNING_S: Final = 60
# A read is many short requests, so a slow reader holds no connection and a retry repeats little.
_RANGE_BYTES: Final = 8 * MIB
_RANGE_TRIES: Final = 3
_BUCKET: Final = re.compile(r"[a-z0-9][a-z0-9._-]*")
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
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._encryption = Encryption.from_environment()
        self.takes_parts = not self._encryption.customer_key
        self._is_answering = False
        self._last_warning = "", -math.inf
        try:
            connect = partial(new_client, new_session(), bucket)
            self._patient, self._prompt = connect(patience), connect(PROMPT)
            self._public = connect(patience, public_endpoint) if public_endpoint else self._patient
        except (*s3_errors.FAILURES, ValueError) as error:
            if s3_errors.is_keyless(error):
                raise self._reported(error, _READING) from None
            raise InvalidInput(
                "cannot use S3 with the given --blobs and AWS_* variables: "
                f"{s3_errors.summary(error)}"
            ) from None

    @contextmanager
    def create(self, key: str, size_bytes: int | None = None) -> Iterator[BlobWriter]:
        begin, put_part = partial(self.begin_parts, key), partial(self._put_part, key)
        writer = PartedWriter(part_bytes(size_bytes), begin, put_part)
        try:
            with closing(writer):
                yield writer
                if writer.upload_id:
                    receipts = writer.receipts()
                    with _upload_is_open():
                        self.finish_parts(key, writer.upload_id, writer.size_bytes, receipts)
                else:
                    arguments = _body(writer.take_unsent()) | self._encryption.of_new_objects
                    with self._asking(_WRITING):
                        self._client.put_object(**self._object(key), **arguments)
        except BaseException:
            if writer.upload_id:
                self._abort(key, writer.upload_id)
            raise

    def begin_parts(self, key: str) -> str:
        arguments = self._object(key) | self._encryption.of_new_objects
        with self._asking(_WRITING):
            return str(self._client.create_multipart_upload(**arguments)["UploadId"])

    def part_url(self, key: str, handle: str, number: int, md5: bytes, lifetime_s: int) -> str:
        part = {"UploadId": handle, "PartNumber": number + 1, "ContentMD5": _in_base64(md5)}
        return self._sign("upload_part", self._object(key) | part, lifetime_s)

    def finish_parts(self, key: str, handle: str, size_bytes: int, receipts: Sequence[str]) -> None:
        arguments = self._object(key) | self._encryption.customer_key
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(receipts, 1)]
        with self._asking(_WRITING, key):
            try:
                self._client.complete_multipart_upload(
                    **arguments, UploadId=handle, MultipartUpload={"Parts": parts}
                )
            except ClientError as error:
                is_repeat = error.response["ResponseMetadata"].get("RetryAttempts")
                if not is_repeat or s3_errors.code_of(error) != "NoSuchUpload":
                    raise  # Otherwise a reply may have been lost, and the object tells.
        with self._asking(_READING, key):
            if self._client.head_object(**arguments)["ContentLength"] != size_bytes:
                raise MissingBlob(key)

    def read(self, key: str, offset: int, size_bytes: int, chunk_bytes: int) -> Iterator[bytes]:
        end = offset + size_bytes
        step = max(1, _RANGE_BYTES // chunk_bytes) * chunk_bytes
        for start in range(offset, end, step):
            wanted = min(step, end - start)
            data = self._range(key, start, wanted)
            for at in range(0, len(data), chunk_bytes):
                yield data[at : at + chunk_bytes]
            if len(data) < wanted:
                return

    def delete(self, key: str) -> None:
        with suppress(MissingBlob), self._asking("s3:DeleteObject", key):
            self._client.delete_object(**self._object(key))
        name = self._prefix + key
        with suppress(*s3_errors.FAILURES):  # If the policy forbids this, a lifecycle rule must.
            listing = self._prompt.list_multipart_uploads(Bucket=self._bucket, Prefix=name)
            for upload in listing.get("Uploads", ()):
                if upload["Key"] == name:
                    self._abort(key, upload["UploadId"])

    def list(self, prefix: str) -> Iterator[BlobInfo]:
        folder = self._prefix + f"{prefix.strip('/')}/".lstrip("/")
        with self._asking("s3:ListBucket"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=folder):
                for each in page.get("Contents", ()):
                    if not each["Key"].endswith("/"):  # Consoles make such objects for folders.
                        yield BlobInfo(each["Key"].removeprefix(self._prefix), each["Size"])

    def local_path(self, key: str) -> None:
        return None

    def signed_url(self, key: str, lifetime_s: int) -> str:
        return self._sign("get_object", self._object(key), lifetime_s)

    def free_bytes(self) -> None:
        return None

    @property
    def _client(self) -> Any:
        """An outage is waited out by the clients, who can try another replica and hold no slot."""
        return self._patient if self._is_answering and not IS_PROMPT.get() else self._prompt

    def _object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _sign(self, operation: str, arguments: dict[str, Any], lifetime_s: int) -> str:
        try:
            return str(self._public.generate_presigned_url(operation, arguments, lifetime_s))
        except s3_errors.FAILURES as error:  # A role's keys cannot be had.
            raise self._reported(error, _READING) from None

    def _put_part(self, key: str, upload_id: str, number: int, data: bytes) -> str:
        part = {"UploadId": upload_id, "PartNumber": number + 1, **self._encryption.customer_key}
        with _upload_is_open(), self._asking(_WRITING, key):
            return str(self._client.upload_part(**self._object(key), **part, **_body(data))["ETag"])

    def _abort(self, key: str, upload_id: str) -> None:
        with suppress(*s3_errors.FAILURES):
            self._prompt.abort_multipart_upload(**self._object(key), UploadId=upload_id)

    def _range(self, key: str, start: int, size_bytes: int) -> bytes:
        """botocore repeats a request only until its response begins, so a cut body is ours."""
        arguments = self._object(key) | self._encryption.customer_key
        arguments["Range"] = f"bytes={start}-{start + size_bytes - 1}"
        tries_left = _RANGE_TRIES
        with self._asking(_READING, key):
            while True:
                try:
                    body = self._client.get_object(**arguments)["Body"]
                except ClientError as error:
                    if s3_errors.code_of(error) not in ("InvalidRange", "416"):
                        raise
                    return b""
                try:
                    with closing(body):
                        return bytes(body.read())
                except BotoCoreError:
                    if not (tries_left := tries_left - 1):
                        raise

    @contextmanager
    def _asking(self, action: str, key: str | None = None) -> Iterator[None]:
        """Surround requests that need the permission `action`.

        With `key`, the absence of that object is `MissingBlob`.
        """
        try:
            yield
        except s3_errors.FAILURES as error:
            self._is_answering = not s3_errors.is_unanswered(error)
            if key and s3_errors.is_missing(error):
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


@contextmanager
def _upload_is_open() -> Iterator[None]:
    try:
        yield
    except MissingBlob:
        raise Unavailable("the bucket dropped an upload that was in progress; try again") from None


def _body(data: bytes) -> dict[str, Any]:
    """botocore sends `bytes` in slices, after a round trip, and a `bytearray` at once."""
    md5 = hashlib.md5(data, usedforsecurity=False).digest()
    body = data if len(data) > _SMALL_BYTES else bytearray(data)
    return {"Body": body, "ContentMD5": _in_base64(md5)}


def _in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
