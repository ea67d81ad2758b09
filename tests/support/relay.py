"""A TCP relay in front of a test's own server, to count bytes and to cut connections."""

import math
import select
import socket
import socketserver
import threading
from contextlib import suppress

import tensorloft


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target.port)) as far:
            other = {self.request: far, far: self.request}
            while True:
                for end in select.select(list(other), [], [])[0]:
                    if not (data := end.recv(1 << 16)) or not relay.lets_through(len(data)):
                        return
                    other[end].sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Link)
        self.target = target
        self.moved_bytes = 0
        """Both ways."""
        self.cut_at_bytes = math.inf
        """The connection that takes `moved_bytes` past this is closed, once."""
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def lets_through(self, size_bytes):
        with self._lock:
            self.moved_bytes += size_bytes
            if self.moved_bytes <= self.cut_at_bytes:
                return True
            self.cut_at_bytes = math.inf
            return False

    def connect(self, **options):
        """Return a client whose every byte passes here."""
        address = f"127.0.0.1:{self.server_address[1]}"
        return tensorloft.connect(address, self.target.token, **{"lane": "grpc", **options})

    def server_close(self):
        self.shutdown()
        super().server_close()
