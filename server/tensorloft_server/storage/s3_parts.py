"""S3's multipart uploads, whose parts others may send. obstore cannot sign those requests.

A part's URL names its upload, which ends when the object appears. So no URL can change an object.
"""

import hashlib
import hmac
import http.client
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final, cast
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

_TIMEOUT_S: Final = 60
_LONGEST_ERROR_BYTES: Final = 1000
_UNFINISHABLE: Final = ("NoSuchUpload", "InvalidPart", "EntityTooSmall")


class Multipart:
    """Each method takes a URL that obstore has signed for the object, and signs it anew.

    They raise `FileNotFoundError` if the upload or one of its parts is not there, or `OSError`.
    """

    def __init__(self, secret_key: str, ca_file: str | None) -> None:
        self._secret_key = secret_key
        self._ca_file = ca_file

    def begin(self, url: str) -> str:
        """Return the id of a new upload."""
        reply, _ = self._request("POST", url, {"uploads": ""}, b"")
        return _parsed(reply).findtext("{*}UploadId", "")

    def part_url(self, url: str, upload_id: str, number: int) -> str:
        return self._signed("PUT", url, _part(upload_id, number))

    def put(
        self, url: str, upload_id: str, number: int, size_bytes: int, chunks: Iterable[memoryview]
    ) -> str:
        """Send a part, and return its ETag."""
        length = {"Content-Length": str(size_bytes)}
        return self._request("PUT", url, _part(upload_id, number), chunks, length)[1]

    def complete(self, url: str, upload_id: str, etags: Sequence[str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(etags, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        reply, _ = self._request("POST", url, {"uploadId": upload_id}, body)
        if _parsed(reply).tag.endswith("Error"):  # It can fail after it has answered 200.
            raise _failure("200 OK", reply)

    def abort_all(self, url: str, name: str) -> None:
        """Abort the uploads of the object, whose whole `name` in its bucket ends the URL's path."""
        parts = urlsplit(url)
        bucket = parts._replace(path="/".join(parts.path.split("/")[: -len(name.split("/"))]) + "/")
        reply, _ = self._request("GET", bucket.geturl(), {"uploads": "", "prefix": name})
        for upload in _parsed(reply).iterfind("{*}Upload"):
            if upload.findtext("{*}Key") == name:
                self._request("DELETE", url, {"uploadId": upload.findtext("{*}UploadId", "")})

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
        url: str,
        query: Mapping[str, str],
        body: bytes | Iterable[memoryview] | None = None,
        headers: Mapping[str, str] = {},
    ) -> tuple[bytes, str]:
        """Return the response's body and ETag."""
        headers = {"Content-Type": "application/octet-stream", **headers}
        signed = self._signed(method, url, query)
        request = urllib.request.Request(signed, cast(bytes, body), headers, method=method)
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                return response.read(), response.headers.get("ETag", "")
        except urllib.error.HTTPError as error:
            with error:
                raise _failure(f"{error.code} {error.reason}", error.read()) from None
        except http.client.HTTPException as error:
            raise OSError(repr(error)) from None

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        context = ssl.create_default_context()
        if self._ca_file:
            context.load_verify_locations(self._ca_file)
        return urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))


def _part(upload_id: str, number: int) -> dict[str, str]:
    return {"uploadId": upload_id, "partNumber": str(number + 1)}


def _parsed(reply: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(reply.strip())
    except ElementTree.ParseError:
        raise _failure("a reply that is not XML", reply) from None


def _failure(status: str, reply: bytes) -> OSError:
    text = f"{status}: {reply[:_LONGEST_ERROR_BYTES].decode(errors='replace')}"
    return (FileNotFoundError if any(code in text for code in _UNFINISHABLE) else OSError)(text)
