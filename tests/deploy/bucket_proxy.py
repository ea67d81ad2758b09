"""An HTTP proxy on loopback, in front of the tests' own S3 server, that misbehaves when told to.

A fault is a function of the request's handler. It returns true if it has dealt with the request.
"""

import http.client
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_STEP_BYTES = 32 << 10


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    range: str | None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self):
        self.pause_s, self.cut_at_bytes, self.loses_reply = 0, None, False
        if not ((fault := self.server.fault_for(self)) and fault(self)):
            self.forward()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def body(self):
        data, size_bytes = bytearray(), int(self.headers.get("Content-Length", 0))
        while len(data) < size_bytes:
            if not (some := self.rfile.read(min(_STEP_BYTES, size_bytes - len(data)))):
                raise ConnectionError
            data += some
            if self.pause_s:
                time.sleep(self.pause_s)
        return data

    def forward(self):
        data = self.body()
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.bucket_port)) as link:
            link.request(self.command, self.path, data, dict(self.headers))  # `Host` is signed.
            response = link.getresponse()
            status, headers, data = response.status, dict(response.getheaders()), response.read()
        if self.loses_reply:
            self.reset()
        else:
            self.reply(status, data, headers)

    def reply(self, status, data, headers):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        data = data[: self.cut_at_bytes]
        step = _STEP_BYTES if self.pause_s else len(data) or 1
        for at in range(0, len(data), step):
            self.wfile.write(data[at : at + step])
            time.sleep(self.pause_s)
        self.close_connection |= self.cut_at_bytes is not None

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True
        return True

    def log_message(self, *arguments):
        pass


class BucketProxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, s3, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket_port = s3.port
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self.misbehave([])
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        # Bytes that wait here would look to their sender as if they had been read.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        super().server_bind()

    def misbehave(self, faults, method="", target=""):
        """Apply one of `faults` to each request that matches, and note those in `requests`."""
        with self._lock:
            self._faults, self._method, self._target = iter(faults), method, target
            self.requests = []

    def fault_for(self, handler):
        with self._lock:
            if self._method in handler.command and self._target in handler.path:
                self.requests.append(
                    Request(handler.command, handler.path, handler.headers["Range"])
                )
                return next(self._faults, None)
        return None

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


def answering(status, code="", message="", more="", *, early=False, **headers):
    """Answer with one of S3's error documents; if `early`, without reading the request's body."""
    fields = f"<Code>{code}</Code><Message>{message}</Message>{more}"
    document = f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{fields}</Error>'

    def fault(handler):
        if not early:
            handler.body()
        handler.reply(
            status, document.encode(), headers | {"Connection": "close"} if early else headers
        )
        return True

    return fault


def resetting(handler):
    return handler.reset()


def stalling(handler):
    """Take no more of the request, and keep the connection open."""
    handler.close_connection = True
    return handler.server.closing.wait()


def never_answering(handler):
    handler.body()
    return stalling(handler)


def losing_the_reply(handler):
    handler.loses_reply = True


def cutting_at(size_bytes):
    return lambda handler: setattr(handler, "cut_at_bytes", size_bytes)


def moving_at(bytes_per_s):
    return lambda handler: setattr(handler, "pause_s", _STEP_BYTES / bytes_per_s)


SLOW_DOWN = answering(503, "SlowDown", "Please reduce your request rate.")
PASSING_FAULTS = [
    answering(500, "InternalError", "We encountered an internal error. Please try again."),
    resetting,
    SLOW_DOWN,
    answering(429, "TooManyRequests"),
    answering(502),
    answering(503, "SlowDown", early=True),
    resetting,
    answering(504),
    SLOW_DOWN,
]
"""Nine, so that only the tenth try works."""
