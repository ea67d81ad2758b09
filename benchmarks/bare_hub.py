"""The bound on a download from `/hub`: a server that only checks a file's blocks and sends them.

The Hub's clients check nothing, so a server that must not send damaged bytes has to read them all.
This one learns each response from the real server at the first request, and then replays it.
"""

import http.client
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from xxhash import xxh3_64_digest

_BLOCK_BYTES: Final = 256 << 10
_BLOCKS_A_SEND: Final = 16


@contextmanager
def mirroring(url: str, scratch: Path) -> Iterator[str]:
    """Yield the URL of a bare server, in another process, that answers as the one at `url` does."""
    command = sys.executable, __file__, urlsplit(url).netloc, scratch
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def _serve(address: str, scratch: str) -> None:
    learned: dict[str, tuple[int, list[tuple[str, str]], str]] = {}

    class Replaying(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def learn(self) -> tuple[int, list[tuple[str, str]], str]:
            with closing(http.client.HTTPConnection(address)) as link:
                token = {"Authorization": self.headers["Authorization"]}
                link.request("GET", self.path, headers=token)
                response = link.getresponse()
                with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                    file.write(response.read())
            return response.status, response.getheaders(), file.name

        def do_HEAD(self) -> None:
            if self.path not in learned:
                learned[self.path] = self.learn()
            status, headers, _ = learned[self.path]
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self) -> None:
            self.do_HEAD()
            block = memoryview(bytearray(_BLOCK_BYTES))
            with open(learned[self.path][2], "rb", buffering=0) as file:
                while True:
                    start = file.tell()
                    for _ in range(_BLOCKS_A_SEND):
                        xxh3_64_digest(block[: file.readinto(block)])
                    if not (size_bytes := file.tell() - start):
                        return
                    self.connection.sendfile(file, start, size_bytes)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Replaying)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
