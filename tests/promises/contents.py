"""One of everything that a store can hold, and all that a caller can then see of it."""

import collections
import dataclasses
import io
import operator
import wave
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256, shake_128

import ml_dtypes
import numpy as np
from tensorboard.compat.proto import graph_pb2

import tensorloft
from tensorloft._transport.outbox.scalar_rows import pack_rows
from tensorloft.proto.v1.runs_pb2 import LogRequest
from tests.client.formats.files import Q, noise, write_gguf
from tests.server.boards.test_projector import ask, write_embedding
from tests.server.runs.launches import Run, keeping, ref_of
from tests.server.runs.test_on_boards import drawn
from tests.support import events
from tests.support.people import Visitor
from tests.support.server import wait_for
from tests.support.walks import Walk

PASSWORD = "a frozen password"
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class State:
    params: dict
    step: int


def every_kind_of_value():
    import jax

    kinds = bool, "int8", "uint64", "float16", "float64", "complex64", ml_dtypes.bfloat16
    kinds += ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.int4
    return {
        "tensors": [np.arange(6).reshape(2, 3).astype(kind) for kind in kinds],
        "shapes": (np.array(-0.0), np.empty((0, 2)), np.float32(np.nan)),
        "blocks": np.arange(600_000, dtype=np.uint32).astype(np.uint8),
        "literals": [True, -(2**70), 0.1, 1j, "é", b"\0", {1, 2}, None],
        "keys": collections.OrderedDict([("0", 1), (0, 2), ((1, "a"), 3), ("a.b", 4)]),
        "classes": [Point(1, np.ones(2)), State({"w": np.ones(1)}, 7), collections.deque([1], 3)],
        "prng": jax.random.key(0),
        "callback": tensorloft.HostCallback(operator.neg),
    }


def fill(server, scratch):
    with server.connect() as admin:
        admin.access.add_workspace("team")
        admin.access.add_user("ada", PASSWORD, display_name="Ada")
        admin.access.grant("ada", "editor", workspace="team")
        admin.access.set_quota(5 << 40, workspace="team")
        admin.access.add_user("gone")
        admin.access.update_user("gone", active=False)
        # Its workspace stays empty, so that it is never called.
        admin.webhooks.add(f"{server.http}/no-receiver", finished=True, description="frozen")
        token = admin.access.create_token("for ever", username="ada").secret
    with server.connect(token=token, workspace="team") as loft:
        _fill_trees(loft, scratch)
        _fill_history(loft)
        _fill_runs(loft, scratch / "logs")
        _fill_findings(loft)
        _fill_record(loft)
        _fill_bulk_and_trash(loft)
        chosen = [each.id for each in loft.experiments()]
        loft.boards.share(loft.boards.launch(chosen, description="live").id)
        arguments = ["--window_title=ended"]
        loft.boards.kill(loft.boards.launch(chosen, pool="process", tensorboard_args=arguments).id)
    with server.connect(token=token, workspace="team", lane="local") as loft:
        loft.save("unverified", np.arange(500))
        _fill_wide(loft)  # On no board, whose points are recorded one by one.
    return token


def _fill_trees(loft, scratch):
    loft.save("values", every_kind_of_value(), step=2**40, metadata={"note": ["é", 1]})
    loft.save("buffers", [io.BytesIO(b"extra state"), memoryview(b"view")])
    loft.delete(loft.save("values", np.arange(99)), permanent=True)  # Garbage, and a spent number.

    def save_shard(rank):
        shard = tensorloft.Shard(np.full((2, 2), rank), (0, 2 * rank), (2, 4))
        loft.save("sharded", {"w": shard}, rank=rank, world_size=2, save_id="job")

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(save_shard, range(2)))
    tensors = {"token_embd.weight": (noise(2, 34), Q.Q8_0), "blk.0.attn_q.weight": np.eye(2)}
    loft.push(write_gguf(scratch / "model.gguf", tensors, blocks=1), "gguf")
    loft.pull("sharded", scratch / "model.safetensors")
    loft.push(scratch / "model.safetensors", "safetensors")
    (base := scratch / "base").mkdir()
    (base / "config.json").write_text("{}")
    loft.publish("sharded", "published", files=base)
    loft.compute("t['w'] * 2", {"t": "sharded"}, save_as="computed")
    loft.diff("sharded@1", loft.save("sharded", {"w": np.ones((2, 4))}))


def _fill_history(loft):
    """Every way to encode a block, a chain of patches, and a base that no version uses."""
    ramp = np.arange(70_000, dtype=np.uint32) % 251
    for step in range(4):
        sparse = ramp.copy()  # Its second block never changes.
        sparse[: 100 * step : 7] += 1
        tree = {"sparse": sparse, "dense": np.linspace(1, 2, 2000, dtype=np.float32) + step / 2**20}
        if step == 0:
            tree["floats"] = np.linspace(-1, 1, 3000).astype(ml_dtypes.bfloat16)
            tree["planes"] = np.arange(3000, dtype=np.int16)
            tree["raw"] = np.frombuffer(shake_128(b"raw").digest(5000), np.uint8)
        loft.save("history", tree)
    loft.compact("history")
    loft.delete("history@3", permanent=True)


def _fill_runs(loft, logs):
    with loft.trial("logged", "a") as trial:
        trial.log_hparams({"lr": 0.1, "optimiser": "adam", "warm": True})
        trial.log_hparams({"decay": "1e-4", "seed": 2**62 + 7})
        for step in range(3):
            trial.log({"loss": [1 / 3, np.nan, np.inf][step]}, step=10 * step)
            trial.log_histogram("weights", np.arange(9) * step, step)
            trial.log_image("picture", np.eye(4) * step / 2, step)
            trial.log_text("note", f"step **{step}**", step)
            trial.save({"w": np.full(4, step, np.float32)}, step)
            trial.flush()
    with loft.trial("daily", "a", labels=["best", "é"], note="Two\nlines") as trial:
        trial.log({"table": [{"a": 1.5, "b": "é"}], "i": tensorloft.Image(np.eye(2), "A caption")})
    _fill_lineage(loft)
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16))
    audio = {"sample_rate": 8000, "encoded_audio_string": sound.getvalue()}
    graph = graph_pb2.GraphDef(node=[{"name": "x", "op": "Const"}]).SerializeToString()
    first = events.curve((step, step / 2) for step in range(100))
    first += events.summary(0, tag="sound", audio=audio) + events.record(graph_def=graph)
    first += events.scalar(2**40, 1, "tokens")
    events.append(logs / "resumed", first + events.scalar(100, 1)[:-1] + b"!")
    events.append(logs / "resumed", events.curve([(50, -1), (51, -2)], events.T0 + 9), number=1)
    write_embedding(logs / "resumed", metadata=["é", *"bcdef"])
    loft.sync(logs, "synced", notice=lambda text: None)


def _fill_wide(loft):
    """Tiles of every width, and last batches that no series' row has counted."""
    launch = Run(loft, "wide", "a").launch(reports=False)
    for steps in range(600), range(600, 660), [660]:
        rows = pack_rows(
            (step, 1.7e9 + step / 4, {f"t{at}": at + step % 5 / 4 for at in range(257)})
            for step in steps
        )
        ids = {"trial_id": launch.run.id, "writer_id": "w", "sequence": next(launch.sequence)}
        launch.run.runs.Log(LogRequest(**ids, rows=rows))


def _fill_bulk_and_trash(loft):
    """Values that are too large for the catalog, in use and in each kind of entry of the trash."""
    picture = np.frombuffer(shake_128(b"picture").digest(3 * 80 * 80), np.uint8).reshape(80, 80, 3)
    for experiment, name in ("bulk", "kept"), ("bulk", "deleted"), ("deleted", "a"):
        with loft.trial(experiment, name) as trial:
            trial.log({"loss": 1}, 1)
            trial.log_image("picture", picture, 1)
            trial.save({"text": "long " * 100_000, "bytes": bytes(300_000), "name": name}, 1)
    loft.save("long manifest", [f"{number} " * 3000 for number in range(150)])
    loft.delete_trial("bulk", "deleted")
    loft.delete_experiment("deleted")
    loft.delete("deleted/a@1")


def check_trash(server, token):
    """Restore what `_fill_bulk_and_trash` deleted, if the store has it. Call it after `observe`."""
    with server.connect(token=token, workspace="team") as loft:
        if not any(each.name == "bulk" for each in loft.experiments()):
            return
        assert [each.name for each in loft.trash()] == ["deleted/a@1", "deleted", "bulk/deleted"]
        [kept] = loft.images("bulk", "kept", "picture")
        for entry in loft.trash():
            loft.undelete(entry)
        for experiment, name in ("bulk", "deleted"), ("deleted", "a"):
            assert loft.images(experiment, name, "picture")[0].encoded == kept.encoded
            tree = loft.load(loft.get_trial(experiment, name).latest())
            assert tree == {"text": "long " * 100_000, "bytes": bytes(300_000), "name": name}
        assert loft.usage()[0].quota_bytes == 5 << 40


def _fill_findings(loft):
    """Figures, sketches and a finding, of checkpoints that retention has deleted."""
    with loft.trial("measured", "a") as trial:
        Walk().save(trial, range(10, 70, 10), spike_at=50, keep_last=1)
        trial.findings()


def check_findings(server, token):
    """A new checkpoint must be comparable with the stored sketches. Call it after `observe`."""
    with server.connect(token=token, workspace="team") as loft:
        if not any(each.name == "measured" for each in loft.experiments()):
            return
        with loft.trial("measured", "a") as trial:
            state, _ = trial.resume()
            walk = Walk(seed=1, state=state)
            walk.state["layers"][0]["w"] = walk.state["layers"][0]["w"] * 2
            walk.save(trial, [70])
            found = [(each.kind, each.step, each.paths) for each in trial.findings()]
        assert found == [("spike", 50, [("layers", 2, "w")]), ("spike", 70, [("layers", 0, "w")])]


def _fill_record(loft):
    """Why an attempt died, what it printed, and its system metrics."""
    trial = loft.trial("died", "a")
    print("the last line, é")
    wait_for(trial.system_metrics)
    trial.close(error=MemoryError("no more"))  # If raised, its traceback would have our paths.


def _fill_lineage(loft):
    run = Run(loft, "lineage", "before")
    good, _ = run.launch().train({10: 2, 20: np.nan}, retention=keeping(9, 1))
    second = run.launch(good)
    second.train({15: 1}, metrics={"val": 0.5})
    second.end()
    run.alias(ref_of(good), "good")
    run.rename("after")
    loft.score("lineage/after@good", {"test": 0.25})
    Run(loft, "lineage", "fork", run.clock).launch(good).log({11: 3})


def observe(server, token, scratch):
    """Return what is stored, as JSON can hold it, in words that do not change with a release."""
    with server.connect(token=token, workspace="team") as loft, server.connect() as admin:
        versions = [each for newest in loft.trees() for each in loft.versions(newest.name)]
        [live] = loft.boards.list(states="live")
        board = events.Board(server.http + live.service_address, token)
        for trial in loft.trials():  # So that the board has every checkpoint's point.
            loft.get_trial(trial.experiment, trial.name).findings()
        wait_for(lambda: "checkpoint_norm" in board.json("plugin/scalars/tags")["logged/a"])
        seen = {
            "users": [(u.id, u.name, u.display_name, u.active) for u in admin.access.users()],
            "members": [(each.username, each.role) for each in loft.access.members()],
            "tokens": [each.description for each in loft.access.tokens()][:1],
            "hparams": [dict(each.hparams) for each in loft.summary("logged")],
        }
        for each in admin.webhooks.list():
            seen["webhook"] = each.url, each.description, each.workspace, each.events, each.stall_s
        for version in versions:
            fields = "step", "size_bytes", "sent_bytes", "metadata", "trial_id", "created"
            seen[version.ref] = [str(getattr(version, name)) for name in fields]
            seen[version.ref, "tree"] = _described(loft.load(version))
            seen[version.ref, "treedef"] = loft.treedef(version).SerializeToString()
        if any(each.name == "lineage" for each in loft.experiments()):  # Not in the first release.
            run = Run(loft, "lineage", "after")
            seen["attempts"] = [(e.user, e.resumed_from, e.abandoned) for e in run.attempts()]
            seen["line"] = [(e.step, e.abandoned, dict(e.metrics)) for e in run.versions()]
            seen["moved"] = [loft.version(f"lineage/before@{e}").ref for e in ("2", "good")]
            words = {"run": "synced/resumed", "name": "words:00007"}
            seen["words"] = [ask(server, live, e, **words).body for e in ("tensor", "metadata")]
        if loft.trees("published"):  # The Hub's clients keep what a commit holds for good.
            repo = "/hub/team/{}_/published/{}".format
            seen["refs"] = Visitor(server, token).get(repo("api/models/", "refs")).text
            reply = Visitor(server, token).get(repo("", "resolve/1/model.safetensors"))
            seen["served"] = reply.headers["ETag"], reply.text, loft.version("published").inputs
            seen["published"] = [e.read_bytes() for e in loft.pull("published", scratch / "model")]
        if any(each.name == "died" for each in loft.experiments()):  # Only since format 3.
            died = loft.get_trial("died", "a")
            metrics = {name: each.values.tolist() for name, each in died.system_metrics().items()}
            seen["record"] = died.attempt().error, died.attempt().exit_code, died.output(), metrics
        for each in loft.trials(where="'best' in labels"):  # Only since format 3.
            place = each.experiment, each.name
            seen["annotated"] = each.labels, each.note
            seen["caption"] = [image.caption for image in loft.images(*place, "i")]
            seen["table"] = [(table.columns, table.rows) for table in loft.tables(*place, "table")]
        for name in "gguf", "safetensors":
            [path] = loft.pull(name, scratch / f"pulled.{name}")
            seen[name] = path.read_bytes()
        for experiment in loft.experiments():
            seen[experiment.name] = [(each.id, each.name) for each in experiment.trials]
            for series in loft.series(experiment.name):
                place = experiment.name, series.trial, series.tag
                seen[place] = series.plugin, series.point_count
                for raw in (False, True) if series.plugin == "scalars" else ():
                    curve = loft.scalars(*place, raw=raw)
                    seen[*place, raw] = curve.steps, curve.values, curve.wall_times
        for each in loft.boards.list():
            fields = "description", "username", "resource_pool", "state", "exit_status"
            seen[each.id] = [getattr(each, name) for name in fields], list(each.experiment_ids)
            seen[each.id, "log"] = next(iter(loft.boards.logs(each.id))).text
        # Points only: how TensorBoard lists and words them is its own affair.
        for key, points in drawn(board).items():
            if len(key) == 3 and key[0] in ("scalars", "histograms", "images", "audio", "text"):
                seen[key] = points
        seen["graph"] = board.bytes("plugin/graphs/graph", run="synced/resumed")
    return {str(key): _described(value) for key, value in seen.items()}


def _described(value):
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)} {_described(value.tobytes())}"
    if isinstance(value, io.BytesIO | memoryview):
        data = value.getvalue() if isinstance(value, io.BytesIO) else bytes(value)
        return [type(value).__name__, _described(data)]
    if isinstance(value, bytes):
        return sha256(value).hexdigest()[:16]
    if isinstance(value, tensorloft.HostCallback):
        return _described(value.to_proto().SerializeToString())
    if dataclasses.is_dataclass(value):
        return [type(value).__name__, _described(vars(value))]
    if isinstance(value, dict):
        return [type(value).__name__, *([repr(k), _described(v)] for k, v in value.items())]
    if isinstance(value, list | tuple | set | collections.deque):
        return [type(value).__name__, *map(_described, value)]
    return value if isinstance(value, str) else repr(value)
