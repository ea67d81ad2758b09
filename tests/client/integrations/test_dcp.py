"""`torch.distributed.checkpoint` through the writer and the reader, and its folders."""

import enum
import pickle
import re
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import tensorloft
from tensorloft._formats.dcp import is_dcp_folder
from tests.support import needs

torch = needs.module("torch")
dcp = needs.module("torch.distributed.checkpoint")
integration = needs.module("tensorloft.integrations.dcp")
TensorloftReader, TensorloftWriter = integration.TensorloftReader, integration.TensorloftWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

Position = namedtuple("Position", "epoch batch")


class Phase(enum.Enum):
    WARM = 1


def imported(loft, folder):
    assert is_dcp_folder(folder)
    return loft.push(folder, "imported")


def as_lists(tree):
    if isinstance(tree, dict):
        return {key: as_lists(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(as_lists, tree))
    return tree.tolist() if hasattr(tree, "tolist") else tree


def test_jobs_of_several_ranks_resume_exactly_and_load_on_any_number(run_job, loft, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    (found,) = run_job("dcp_ranks", [tmp_path], env=env)

    assert found["killed"] == found["whole"] == found["2"] == found["1"]
    assert loft.diff("sweep/killed", "sweep/whole") == {}
    killed, whole = (loft.scalars("sweep", name, "loss") for name in ("killed", "whole"))
    assert list(killed.steps) == list(range(1, 10))
    assert list(killed.values) == list(whole.values)
    trial = loft.get_trial("sweep", "killed")
    assert [each.step for each in trial.versions()] == [6, 9]
    assert trial.attempts()[-1].resumed_from == "sweep/killed@1"

    grid = np.arange(16.0).reshape(4, 4)
    assert loft.load("striped")["w"].tolist() == grid.tolist()
    assert found["rows"] == [grid[:1].tolist(), grid[2:3].tolist()]
    lists = [grid, 2 * grid, grid, 7, {"a": 1, "b": [grid[0], grid[1]]}, 3]
    stages = as_lists({"model": {"layer0": grid, "layer1": grid + 1}, "list": lists})
    for name in "stages", "alone":
        assert as_lists(loft.load(name)) == stages
        assert as_lists(loft.load(imported(loft, tmp_path / name))) == stages
    assert [loft.load(each)["w"][0, 1] for each in loft.versions("cached")] == [1, 2]
    assert "at own1: a value of type object cannot be stored" in found["failure"]
    assert "disagree at n" in found["conflict"]
    assert loft.trees("failed") == []
    assert found["seen"] == [2, 2]

    trial = loft.get_trial("sweep", "process")
    (attempt,) = trial.attempts()
    assert [(each.step, each.attempt_id) for each in trial.versions()] == [
        (1, attempt.id),
        (2, attempt.id),
    ]


def test_tensors_and_values_are_stored_as_data_under_their_keys(loft, tmp_path):
    def state(n):
        return {
            "model": {"a.weight": torch.full((3, 2), n).bfloat16().T, "none": torch.ones(0, 2)},
            "groups": [{"lr": n / 8, "betas": (n, 1), "names": ["a"] * n, "fused": None}],
            "count": torch.tensor(n),
            "numpy": np.full(2, n),
            "mixed": (torch.full((1,), n), np.full(1, n), np.float32(n)),
            "position": Position(n, 0),
            "path": Path(f"data{n}"),
        }

    writer = TensorloftWriter("name", step=10, loft=loft, metadata={"by": "me"})
    dcp.save(state(2), storage_writer=writer)
    loaded = state(1)
    dcp.load(loaded, storage_reader=TensorloftReader("name", loft=loft))

    assert repr(loaded) == repr(state(2))
    assert (writer.version.step, writer.version.metadata) == (10, {"by": "me"})
    assert loft.tensor("name", ("model", "a.weight"))[0].tolist() == [2, 2, 2]
    assert loft.load("name", ("groups", 0, "lr")) == 0.25
    assert loft.pull("name", tmp_path / "model.safetensors", path="model")


@pytest.mark.parametrize("bias", [np.ones(2, np.float32), torch.ones(2)])
def test_the_reader_reads_what_save_stored(loft, bias):
    loft.save("saved", {"w": np.eye(2, dtype=np.float32), "state": {0: {"b": bias}}, "n": 3})
    w, b = torch.zeros(2, 2), torch.zeros(2)
    state = {"w": w, "state": {0: {"b": b}}, "n": 0}

    dcp.load(state, storage_reader=TensorloftReader("saved", loft=loft))

    assert (w.tolist(), b.tolist(), state["n"]) == ([[1, 0], [0, 1]], [1, 1], 3)


def test_a_trial_is_rolled_back_only_by_a_reader_that_is_given_it(loft):
    state = {"w": torch.ones(1)}
    with loft.trial("sweep", "a") as trial:
        for step in 1, 2, 3:
            trial.log({"loss": step}, step=step)
            dcp.save(state, storage_writer=TensorloftWriter("sweep/a", step, loft=loft))
    first = trial.versions()[0]
    with loft.trial("sweep", "a") as trial:
        dcp.load(state, storage_reader=TensorloftReader(first, loft=loft))
        trial.log({"test": 1}, step=3)
        assert trial.latest().step == 3
        dcp.load(state, storage_reader=TensorloftReader(trial, version=first))
        trial.log({"loss": 0}, step=2)
    assert list(loft.scalars("sweep", "a", "loss").values) == [1, 0]


def test_an_offline_save_is_resumed_by_the_trial(workspace, tmp_path):
    def state(n):
        return {"model": {"w": torch.full((2,), n)}, "groups": [{"lr": n}]}

    with tensorloft.connect(workspace=workspace, offline=True, spool=tmp_path) as offline:
        with offline.trial("sweep", "a") as trial:
            dcp.save(state(2), storage_writer=TensorloftWriter(trial, 5))
        with offline.trial("sweep", "a") as trial:
            with pytest.raises(dcp.CheckpointException, match=r"trial\.resume"):
                dcp.load(state(0), storage_reader=TensorloftReader(trial))
            assert repr(trial.resume(like=state(0))) == repr((state(2), 5))


def test_mistakes_are_refused_with_the_remedy(loft):
    writer = TensorloftWriter("name", loft=loft)
    with pytest.raises(dcp.CheckpointException, match=r"at a\.b: .* save its state_dict"):
        dcp.save({"a": {"b": torch.nn.Tanh()}}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="put the rank in the key"):
        dcp.save({"a": tensorloft.PerRank(1)}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="would be loaded as its value"):
        dcp.save({"a": [Phase.WARM]}, storage_writer=writer)
    with pytest.raises(tensorloft.InvalidInput, match="leave it out"):
        dcp.save({"a": 1}, storage_writer=writer, checkpoint_id="folder")
    with pytest.raises(tensorloft.InvalidInput, match="keep_last needs a trial"):
        TensorloftWriter("name", keep_last=1)
    with pytest.raises(dcp.CheckpointException, match="has no checkpoint"):
        dcp.load({"a": 1}, storage_reader=TensorloftReader(loft.trial("sweep", "new")))
    assert loft.trees() == []


def test_a_reader_that_finds_no_checkpoint_starts_the_run_anew(loft):
    for steps in 3, 1:
        with loft.trial("sweep", "a") as trial:
            with pytest.raises(dcp.CheckpointException, match="has no checkpoint"):
                dcp.load({"a": 1}, storage_reader=TensorloftReader(trial))
            for step in range(steps):
                trial.log({"loss": 0}, step)
    assert [(each.kind, each.abandoned) for each in trial.attempts()] == [
        ("starts", True),
        ("starts", False),
    ]


class Trap:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_folder_is_read_without_running_its_pickles(loft, tmp_path):
    state = {"w": torch.eye(2, 3).bfloat16().T, "groups": [{"lr": 0.5, "path": Path("a")}]}
    dcp.save(state, checkpoint_id=tmp_path / "good")
    assert repr(loft.load(imported(loft, tmp_path / "good"), like=state)) == repr(state)

    told = []
    dcp.save({"trap": Trap(tmp_path / "ran"), "w": torch.ones(1)}, checkpoint_id=tmp_path / "bad")
    assert list(loft.load(loft.push(tmp_path / "bad", "bad", notice=told.append))) == ["w"]
    assert re.search(r"not loaded into the tree: 'trap' in .* names (_?io\.)open", told.pop())
    (tmp_path / "bad/.metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert loft.load(loft.push(tmp_path / "bad", "bad", notice=told.append)) == {}
    assert "could run code" in told.pop()
    assert set(loft.files("bad")) == {".metadata", "__0_0.distcp"}
    assert not (tmp_path / "ran").exists()


def test_a_folder_shares_its_bytes_with_its_tensors(loft, tmp_path):
    state = {"w": torch.randn(512, 512), "turned": torch.randn(2, 3).T, "n": torch.tensor(2)}
    dcp.save(state, checkpoint_id=tmp_path / "in")

    assert imported(loft, tmp_path / "in").sent_bytes < 1.1 * state["w"].nbytes
    assert as_lists(loft.load("imported")) == as_lists(state)
    for path in loft.pull("imported", f"{tmp_path}/out/"):
        assert path.read_bytes() == (tmp_path / "in" / path.name).read_bytes()


def test_a_state_with_only_numpy_arrays_comes_back(loft):
    dcp.save({"a": np.ones(2), "b": [np.ones(1)]}, storage_writer=TensorloftWriter("n", loft=loft))
    state = {"a": np.zeros(2), "b": [np.zeros(1)]}
    dcp.load(state, storage_reader=TensorloftReader("n", loft=loft))
    assert repr(state) == repr({"a": np.ones(2), "b": [np.ones(1)]})


def test_packed_floats_and_other_values_come_back_beside_tensors(loft):
    def state(n):
        packed = torch.full((2, 3), n, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        others = {"size": torch.Size([n]), "set": {n}, "pair": (np.full(2, n), "text"), "none": []}
        return {"a": torch.full((2,), n), "b": torch.tensor(n), "packed": packed, **others}

    dcp.save(state(2), storage_writer=TensorloftWriter("n", loft=loft))
    loaded, saved = state(1), state(2)
    dcp.load(loaded, storage_reader=TensorloftReader("n", loft=loft))

    assert loaded.pop("packed").view(torch.uint8).equal(saved.pop("packed").view(torch.uint8))
    assert repr(loaded) == repr(saved)


def test_many_tensors_are_read_in_few_calls(loft, monkeypatch):
    def state(n):
        return {part: {f"w{i}": torch.full((4,), n * i) for i in range(50)} for part in "ab"}

    dcp.save(state(1) | {"c": torch.ones(9)}, storage_writer=TensorloftWriter("n", loft=loft))
    loaded, calls, load = state(0), [], loft.load
    monkeypatch.setattr("tensorloft.integrations._dcp_items._BATCH_BYTES", 40 * 32)
    monkeypatch.setattr(loft, "load", lambda *given: calls.append(given[1]) or load(*given))
    dcp.load(loaded, storage_reader=TensorloftReader("n", loft=loft))

    assert as_lists(loaded) == as_lists(state(1))
    assert calls == [("a",), (), ("b",)]


def test_a_damaged_folder_is_refused(loft, tmp_path):
    dcp.save({"w": torch.ones(100)}, checkpoint_id=tmp_path)
    data, metadata = tmp_path / "__0_0.distcp", tmp_path / ".metadata"
    for file, cause in (data, "truncated"), (metadata, "damaged"):
        file.write_bytes(file.read_bytes()[:-100])
        with pytest.raises(tensorloft.InvalidInput, match=cause):
            imported(loft, tmp_path)
    metadata.unlink()
    with pytest.raises(tensorloft.InvalidInput, match="did not finish"):
        imported(loft, tmp_path)
