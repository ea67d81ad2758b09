"""Asking a board over HTTP, and finding its worker."""

import http.client
import json
import ssl
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import psutil

from tensorloft.proto.determined.task.v1 import task_pb2
from tests.support.server import wait_for

QUEUED, STARTING = task_pb2.STATE_QUEUED, task_pb2.STATE_STARTING
RUNNING = task_pb2.STATE_RUNNING
TERMINATING, TERMINATED = task_pb2.STATE_TERMINATING, task_pb2.STATE_TERMINATED
LOSS = [0.5, 0.25, 0.125]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.body)


def request(url, token=None, headers=None, body=None, ca_file=None, method=None):
    """Send the URL's path exactly as it is written, and follow no redirect."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=ca_file)
        context.check_hostname = False
        connection = http.client.HTTPSConnection(parts.netloc, context=context, timeout=90)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=90)
    sent = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
    try:
        target = url.partition(parts.netloc)[2]
        connection.request(method or ("GET" if body is None else "POST"), target, body, sent)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def visit(server, board, path="", headers=None, token=None, **query):
    url = f"{server.http}{board.service_address}{path}{'?' + urlencode(query) if query else ''}"
    return request(url, token or server.token, headers, ca_file=server.connection.get("ca_file"))


def curve(server, board, run="a", tag="loss"):
    points = visit(server, board, "data/plugin/scalars/scalars", run=run, tag=tag).json()
    return [value for _, _, value in points]


def log_experiment(loft, name="sweep", trials=("a", "b"), values=LOSS):
    for trial_name in trials:
        with loft.trial(name, trial_name) as trial:
            for step, value in enumerate(values):
                trial.log({"loss": value}, step=step)
    return next(each for each in loft.experiments() if each.name == name)


def wait_for_state(loft, board, state):
    wait_for(lambda: loft.boards.get(board.id).state == state, what=task_pb2.State.Name(state))
    return loft.boards.get(board.id)


def worker_of(board):
    """The process that a `process` board's record names."""
    return psutil.Process(int(board.container.parent.split()[1]))


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [
        child for child in children if is_alive(child) and "boards.worker" in str(child.cmdline())
    ]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening_on(process):
    (socket,) = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    return f"{socket.laddr.ip}:{socket.laddr.port}"
