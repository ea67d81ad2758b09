"""Large writes to S3, and multipart uploads whose parts others may send.

obstore cannot sign a part for others, and its timeouts cover the whole of a request's body, so
they cannot tell a slow upload from a stalled one.

A part's URL names its upload, which ends when the object appears. So no URL can change an object.
"""

import base64
import hashlib
import hmac
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Final, TypeAlias
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tensorloft._core.limits import MIB
from tensorloft_server.storage.s3_http import Patience, Sender, failure

_KEPT_BYTES: Final = 32 * MIB

Url: TypeAlias = Callable[[], str]
"""Returns a fresh URL that obstore has signed for an object."""


class Multipart:
    """Each method signs its object's URL anew, for the request that it makes.

    They raise `FileNotFoundError` if the upload or one of its parts is not there, or `OSError`.
    """

    def __init__(self, secret_key: str, sender: Sender, patience: Callable[[], Patience]) -> None:
        self._secret_key = secret_key
        self._sender = sender
        self._patience = patience

    def put_whole(self, url: Url, data: bytearray) -> None:
        self._request("PUT", url, {}, lambda: [data], _described(data))

    def begin(self, url: Url) -> str:
        """Return the id of a new upload."""
        reply, _ = self._request("POST", url, {"uploads": ""}, list, {"Content-Length": "0"})
        return _parsed(reply).findtext("{*}UploadId", "")

    def part_url(self, url: str, upload_id: str, number: int) -> str:
        return self._signed("PUT", url, _part(upload_id, number))

    def put(self, url: Url, upload_id: str, number: int, data: bytearray) -> str:
        """Send a part, and return its ETag."""
        query = _part(upload_id, number)
        return self._request("PUT", url, query, lambda: [data], _described(data))[1]

    def relay(
        self, url: Url, upload_id: str, number: int, size_bytes: int, chunks: Iterable[memoryview]
    ) -> str:
        """Send a part as it arrives, and return its ETag. One too large to keep gets one try."""
        kept: list[bytes] = []
        rest, is_kept = iter(chunks), size_bytes <= _KEPT_BYTES

        def from_the_start() -> Iterator[bytes | memoryview]:
            yield from kept
            for chunk in rest:
                if is_kept:
                    kept.append(bytes(chunk))
                yield chunk

        query, length = _part(upload_id, number), {"Content-Length": str(size_bytes)}
        return self._request("PUT", url, query, from_the_start, length, once=not is_kept)[1]

    def complete(self, url: Url, upload_id: str, etags: Sequence[str]) -> None:
        """End the upload. The caller must then check that the object is there."""
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(etags, 1)
        )
        data = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        try_count = 0

        def body() -> list[bytes]:
            nonlocal try_count
            try_count += 1
            return [data]

        try:
            self._request("POST", url, {"uploadId": upload_id}, body, _described(data))
        except FileNotFoundError as error:
            if try_count == 1 or "NoSuchUpload" not in str(error):  # Else a reply was lost.
                raise

    def abort(self, url: Url, upload_id: str) -> None:
        with suppress(FileNotFoundError):
            self._request("DELETE", url, {"uploadId": upload_id})

    def abort_all(self, url: Url, name: str) -> None:
        """Abort the uploads of the object, whose whole `name` in its bucket ends the URL's path."""

        def bucket_url() -> str:
            parts = urlsplit(url())
            path = "/".join(parts.path.split("/")[: -len(name.split("/"))])
            return parts._replace(path=f"{path}/").geturl()

        reply, _ = self._request("GET", bucket_url, {"uploads": "", "prefix": name})
        for upload in _parsed(reply).iterfind("{*}Upload"):
            if upload.findtext("{*}Key") == name:
                self.abort(url, upload.findtext("{*}UploadId", ""))

    def _signed(self, method: str, url: str, query: Mapping[str, str]) -> str:
        """Signature Version 4, with the time, the scope and the lifetime that `url` has."""
        parts = urlsplit(url)
        fields = {**dict(parse_qsl(parts.query)), **query}
        del fields["X-Amz-Signature"]
        text = urlencode(sorted(fields.items()), quote_via=quote)
        request = f"{method}\n{parts.path}\n{text}\nhost:{parts.netloc}\n\nhost\nUNSIGNED-PAYLOAD"
        scope = fields["X-Amz-Credential"].split("/")[-4:]
        summary = hashlib.sha256(request.encode()).hexdigest()
        claim = f"AWS4-HMAC-SHA256\n{fields['X-Amz-Date']}\n{'/'.join(scope)}\n{summary}"
        key = f"AWS4{self._secret_key}".encode()
        for step in *scope, claim:
            key = hmac.digest(key, step.encode(), "sha256")
        return parts._replace(query=f"{text}&X-Amz-Signature={key.hex()}").geturl()

    def _request(
        self,
        method: str,
        url: Url,
        query: Mapping[str, str],
        body: Callable[[], Iterable[bytes | bytearray | memoryview]] | None = None,
        headers: Mapping[str, str] = {},
        *,
        once: bool = False,
    ) -> tuple[bytes, str]:
        """Return the response's body and ETag."""
        patience = self._patience()
        return (patience._replace(tries=1) if once else patience).retrying(
            lambda: self._sender.send(
                method,
                self._signed(method, url(), query),
                body() if body else None,
                {"Content-Type": "application/octet-stream", **headers},
                patience.silence_s,
            )
        )


def _described(data: bytes | bytearray) -> dict[str, str]:
    md5 = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Content-Length": str(len(data)), "Content-MD5": base64.b64encode(md5).decode()}


def _part(upload_id: str, number: int) -> dict[str, str]:
    return {"uploadId": upload_id, "partNumber": str(number + 1)}


def _parsed(reply: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(reply.strip())
    except ElementTree.ParseError:
        raise failure(200, "but not in XML", reply) from None
