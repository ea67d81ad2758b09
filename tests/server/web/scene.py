"""A workspace with something on every page, and a reverse proxy that adds a path prefix."""

import http.client
import http.server
import threading
from urllib.parse import urlencode, urlsplit

import numpy as np
from safetensors.numpy import save_file


def fill(loft, folder):
    """Store a small sweep and a model, and return the path of each kind of page, by name."""
    random = np.random.default_rng(0)
    for rate in 0.001, 0.003, 0.01, 0.03, 0.1, 0.3:
        with loft.trial("sweep", f"lr-{rate}") as trial:
            trial.log_hparams({"lr": rate, "seed": 1234567 + int(rate * 1000), "warmup": 100})
            _train(trial, rate, range(1, 121), random)
    with loft.trial("sweep", "lr-0.3") as trial:
        trial.resume(version=trial.versions()[1])
        _train(trial, 0.3, range(61, 151), random)
    with loft.trial("sweep", "lr-0.3-cooled") as fork:
        fork.resume(version=trial.versions()[0])
        _train(fork, 0.05, range(31, 121), random)
    loft.alias("sweep/lr-0.3@2", "production")
    folder.mkdir()
    weights = {"model.embed_tokens.weight": np.ones((8, 4), np.float32)}
    save_file(weights, folder / "model.safetensors", {"format": "pt", "licence": "text " * 99})
    (folder / "config.json").write_text('{"layers": 1}')
    loft.push(folder, "Models/Tiny")
    experiment = loft.experiment("sweep")
    board = loft.boards.launch([experiment.id], wait=False)
    share = loft.boards.share(board.id)
    token = loft.access.create_token("nightly job").token
    ada = loft.access.add_user(f"ada-{board.workspace_id}", display_name="Ada Lovelace")
    loft.access.grant(ada.name, "admin")
    loft.access.create_token("weekly report", username=ada.name)
    for name in "draft/" + "long-" * 9, "draft/short":
        loft.delete(loft.save(name, {"w": np.zeros(99)}).ref)
    loft.access.set_quota(10**6)
    ref, earlier = "sweep/lr-0.3", "sweep/lr-0.3@1"
    paths = {
        "boards": "boards",
        "board": f"boards/{board.id}",
        "kill": f"boards/{board.id}/kill",
        "unshare": f"boards/{board.id}/shares/{share.id}/revoke",
        "experiments": "experiments",
        "experiment": f"experiments/{experiment.id}",
        "columns": f"experiments/{experiment.id}?pick=1",
        "trial": f"trials/{trial.id}",
        "updates": f"trials/{trial.id}/updates",
        "difference": f"difference?{urlencode({'a': ref, 'b': 'sweep/lr-0.1'})}",
        "trees": "trees",
        "versions": f"versions?{urlencode({'name': ref})}",
        "tensors": f"tensors?{urlencode({'ref': 'Models/Tiny'})}",
        "files": f"files?{urlencode({'ref': 'Models/Tiny'})}",
        "stats": f"stats?{urlencode({'ref': ref})}",
        "diff": f"diff?{urlencode({'ref': ref, 'against': earlier})}",
        "members": "members",
        "remove": f"members/{ada.id}/remove",
        "settings": "settings",
        "audit": "audit",
        "usage": "usage",
        "usage by user": "usage?by=user",
        "trash": "trash",
        "delete experiment": f"experiments/{experiment.id}/delete",
        "delete trial": f"trials/{trial.id}/delete",
        "delete version": f"versions/delete?{urlencode({'ref': earlier})}",
    }
    return {name: f"w/{board.workspace_id}/{path}" for name, path in paths.items()} | {
        "account": "account",
        "revoke": f"account/tokens/{token.id}/revoke",
        "users": "admin/users",
        "user": f"admin/users/{ada.id}",
        "disable": f"admin/users/{ada.id}/disable",
        "workspaces": "admin/workspaces",
        "whole usage": "admin/usage",
        "whole usage by experiment": "admin/usage?by=experiment",
        "gc": "admin/gc",
        "webhooks": "admin/webhooks",
        "whole audit": "admin/audit",
    }


def _train(trial, rate, steps, random):
    for step in steps:
        diverged = rate > 0.2 and step > 110
        loss = np.nan if diverged else 0.3 + 2 * np.exp(-(rate**0.6) * step / 4) + rate
        noisy = loss * random.normal(1, 0.04)
        trial.log({"train/loss": noisy, "val/loss": loss, "val/acc": 1 - loss / 3}, step=step)
        if step % 30 == 0:
            tree = {"embedding": np.full((8, 4), loss), "layers": [{"w": np.full(3, step / 9)}]}
            trial.save(tree, step, metrics={"val/loss": loss})


class _Forwarder(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(f"{self.server.prefix}/"):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        far = http.client.HTTPConnection(urlsplit(self.server.target.http).netloc, timeout=90)
        far.request(self.command, self.path[len(self.server.prefix) :], body, dict(self.headers))
        reply = far.getresponse()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.read())
        return far.close()

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


class PrefixProxy(http.server.ThreadingHTTPServer):
    """Serves `target`, which the test sets, at `url`."""

    prefix = "/team/loft"
    target = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.prefix}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()
