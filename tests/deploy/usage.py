"""What the deployment tests do to a server, however it was put together."""

import json
import uuid
from urllib.parse import urlencode

import numpy as np

from tests.support.server import SERVER_FORKS
from tests.support.services import fetch

LOSSES = [4.0, 2.0, 1.0]


def refused(data, *arguments, env=None):
    """Return what `serve` says as it refuses to start. Later ports override the free ones."""
    flags = ["--data", data, "--port", 0, "--http-port", 0, *arguments]
    done = SERVER_FORKS.run("-m", "tensorloft", "serve", *flags, env=env, timeout=120)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr


def log_losses(loft):
    with loft.trial(f"e-{uuid.uuid4().hex[:8]}", "run") as trial:
        for step, loss in enumerate(LOSSES):
            trial.log({"loss": loss}, step=step)
    return trial


def curve(http, token, board, tls=None):
    """Return the losses that a board of one trial draws, or None while it does not answer."""
    base = f"{http}{board.service_address}data"
    status, runs = fetch(f"{base}/runs", token, tls)
    if status != 200:
        return None
    query = urlencode({"run": json.loads(runs)[0], "tag": "loss"})
    status, points = fetch(f"{base}/plugin/scalars/scalars?{query}", token, tls)
    return [value for _, _, value in json.loads(points)] if status == 200 else None


def use_everything(server, lanes=("grpc", "http"), tls=None):
    """Save and load a tree, log a curve and see it on a board. Returns the tree's ref and board."""
    tree = {"w": np.random.default_rng(0).bytes(12 << 20), "b": b"abcd"}
    tree = {name: np.frombuffer(data, np.float32) for name, data in tree.items()}
    with server.connect() as loft:
        ref = loft.save("model", tree).ref
        trial = log_losses(loft)
        assert list(loft.scalars(trial.experiment, "run", "loss").values) == LOSSES
        board = loft.boards.launch(trial_ids=[trial.id])
    assert curve(server.http, server.token, board, tls) == LOSSES
    for lane in lanes:
        with server.connect(lane=lane) as loft:
            loaded = loft.load(ref)
        assert all(loaded[name].tobytes() == tree[name].tobytes() for name in tree)
    return ref, board
