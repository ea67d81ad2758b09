"""Writing the parts of a blob, on each lane."""

import base64
import hashlib
import http.client
import os
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, TypeAlias
from urllib.parse import urlsplit

from tensorloft._core.uplink import small_slices
from tensorloft._core.writeback import FileWriter
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import LaneFailed, UrlExpired
from tensorloft._transport.lanes.http import HttpLane, Refusal
from tensorloft._transport.lanes.local import LocalLane
from tensorloft._transport.lanes.parts import Part
from tensorloft._transport.streams import send_stream
from tensorloft._values.blocks import View
from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft.proto.v1.trees_pb2 import PlanHeader

Watch: TypeAlias = Callable[[Iterable[View]], Iterator[View]]
"""Passes on the bytes that are being written, and takes note of them."""


class PartWriter(ABC):
    """One save's use of a lane. Threads may share it. It raises `LaneFailed`."""

    lane: ClassVar["pb.WriteLane.ValueType"]

    @abstractmethod
    def write(self, blob: pb.BeginBlobResponse, part: Part, watch: Watch) -> str:
        """Write a part, and return its receipt."""

    def close(self) -> None:  # noqa: B027
        """Let go of what the writer holds open."""


class LocalWriter(PartWriter):
    """Fills the file that the server has made in its own folder."""

    lane = pb.WRITE_LANE_LOCAL

    def __init__(self, header: PlanHeader) -> None:
        LocalLane(header).close()  # It makes sure that the folder is this server's, and ours.
        self._folder = Path(header.blob_folder)

    def write(self, blob: pb.BeginBlobResponse, part: Part, watch: Watch) -> str:
        path = self._folder / blob.path
        try:
            # It is never created here, so an upload that has been collected leaves nothing.
            with path.open("r+b", buffering=0) as file:
                file.seek(part.offset)
                writer = FileWriter(file.fileno())
                for chunk in watch(part.chunks(checked=True)):
                    writer.write(chunk)
                os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                path.unlink()  # The next lane may need the room.
            raise LaneFailed(f"a blob cannot be written ({error})") from None
        return ""


class HttpWriter(HttpLane, PartWriter):
    """Sends parts by signed URL, to the server's HTTP port or straight to the bucket."""

    lane = pb.WRITE_LANE_HTTP

    def write(self, blob: pb.BeginBlobResponse, part: Part, watch: Watch) -> str:
        url = urlsplit(blob.urls[part.number])
        headers = {"Content-Length": str(part.size_bytes)}
        if blob.urls_are_direct:  # The bucket then refuses any other bytes than those checked here.
            md5 = hashlib.md5(usedforsecurity=False)
            for chunk in part.chunks(checked=True):
                md5.update(chunk)
            headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()

        def put(link: http.client.HTTPConnection, target: str) -> str:
            try:
                link.request("PUT", target, watch(small_slices(part.chunks())), headers)
            except (ConnectionError, ssl.SSLEOFError):  # A refusal may precede the part's end.
                raise Refusal(link.getresponse()) from None
            with link.getresponse() as response:
                if response.status not in (http.client.OK, http.client.NO_CONTENT):
                    raise Refusal(response)
                response.read()
                return response.getheader("ETag", "")

        try:
            return self._request(url, put)
        except Refusal as refusal:
            has_expired = refusal.status in (400, 401, 403) and b"expired" in refusal.body.lower()
            kind = UrlExpired if has_expired else LaneFailed
            raise kind(f"{url.hostname} answers {refusal} to a part") from None


class GrpcWriter(PartWriter):
    """Sends each part by a call of its own, so that one tensor has several windows."""

    lane = pb.WRITE_LANE_GRPC

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def write(self, blob: pb.BeginBlobResponse, part: Part, watch: Watch) -> str:
        first = pb.UploadPartRequest(header=pb.PartHeader(ticket=blob.ticket, number=part.number))
        reply = send_stream(
            self._connection, "UploadService/UploadPart", first, lambda: watch(part.chunks())
        )
        return pb.UploadPartResponse.FromString(reply).receipt
