"""What stands in front of the tests' MinIO, and refuses what other S3 services refuse.

MinIO overlooks headers that a signature leaves out, and knows every newer checksum.
"""

import http.client
import re
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

_STEP_BYTES = 256 << 10
_NEWER_CHECKSUMS = ("x-amz-checksum-", "x-amz-sdk-checksum-", "x-amz-trailer")


def refusal(target, headers):
    """Return the status, the code and the message that a request deserves, if it is refused."""
    query, names = parse_qs(urlsplit(target).query), {name.lower() for name in headers}
    if "AWSAccessKeyId" in query or headers.get("Authorization", "").startswith("AWS "):
        return 400, "InvalidRequest", "Sign with AWS4-HMAC-SHA256"
    if any(name.lower().startswith(_NEWER_CHECKSUMS) for name in [*names, *query]):
        return 501, "NotImplemented", "R2, B2 and GCS do not take this checksum"
    if "transfer-encoding" in names:
        return 411, "MissingContentLength", "Give a Content-Length"
    in_header = re.findall(r"SignedHeaders=([^,]*)", headers.get("Authorization", ""))
    if signed := query.get("X-Amz-SignedHeaders") or in_header:
        must_be = {name for name in names if name.startswith("x-amz-") or name == "content-md5"}
        if unsigned := must_be - {"x-amz-content-sha256", *signed[0].split(";")}:
            return 403, "AccessDenied", f"HeadersNotSigned: {', '.join(sorted(unsigned))}"
    return None


class _Link(socketserver.StreamRequestHandler):
    """Reads each request's head. Bodies and responses pass as they are."""

    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.pass_replies, args=(far,), daemon=True)
            replies.start()
            try:
                while (line := self.rfile.readline()) and self.pass_request(line, far):
                    pass
            finally:
                with suppress(OSError):
                    far.shutdown(socket.SHUT_WR)
                replies.join()

    def pass_request(self, line, far):
        headers = http.client.parse_headers(self.rfile)
        left_bytes = int(headers.get("Content-Length", 0))
        if refused := refusal(line.split()[1].decode(), headers):
            self.rfile.read(0 if "Expect" in headers else left_bytes)
            status, code, message = refused
            body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
            head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}"
            self.wfile.write(f"{head}\r\n\r\n{body}".encode())
            return False
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        far.sendall(line + f"{fields}\r\n".encode("latin-1"))
        while left_bytes and (data := self.rfile.read1(min(left_bytes, _STEP_BYTES))):
            far.sendall(data)
            left_bytes -= len(data)
        return not left_bytes

    def pass_replies(self, far):
        with suppress(OSError):
            while data := far.recv(_STEP_BYTES):
                self.request.sendall(data)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


class StrictFront(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, port, target_port):
        super().__init__(("127.0.0.1", port), _Link)
        self.target = "127.0.0.1", target_port
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()
