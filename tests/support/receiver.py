"""A webhook's receiver on loopback."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import wait_for


class Receiver(ThreadingHTTPServer):
    """Keeps every request. It answers with `status`, once `may_answer` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/unguessable"
        self.status = 200
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.requests = []
        self.messages = []
        """Those that it has accepted."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def wait(self, count):
        wait_for(lambda: len(self.messages) >= count, 30, f"{count} messages")
        return self.messages

    def events_until_marker(self, loft):
        """Return the events so far. Messages keep their order, so a marker shows that all came."""
        with suppress(RuntimeError), loft.trial("marker", "marker"):
            raise RuntimeError
        wait_for(lambda: any(each["trial"] == "marker" for each in self.messages), 30, "the marker")
        return [each["event"] for each in self.messages if each["trial"] != "marker"]

    def __exit__(self, *exception):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.requests.append((self.path, self.headers, body))
        self.server.may_answer.wait()
        if status == 200:
            self.server.messages.append(json.loads(body))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass
