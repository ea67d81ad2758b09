"""A pushed folder comes back whole, and its weights are tensors."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

from tensorloft import CorruptData, InvalidInput, NotFound
from tensorloft._api.files import Push
from tensorloft._api.saving import Save
from tensorloft._formats.unpacking import write_folder as unpack
from tensorloft._values.versions import describe_version
from tests.client.formats.files import (
    assert_same,
    contents,
    entry,
    floats,
    noise,
    safetensors_bytes,
    write_folder,
    write_gguf,
)
from tests.support import needs

WEIGHTS = {"w": floats(300, 100), "b": floats(100, seed=1), "none": floats(0)}
FILES = {
    "model.safetensors": WEIGHTS,
    "config.json": b"{}",
    "optimizer.pt": noise(50_000).tobytes(),
    "empty.txt": b"",
    "odd name/é 12:30 \\ *?\n.txt": b"odd",
    "sub/deeper/run.sh": b"#!/bin/sh\n",
}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "in", FILES)


def test_a_folder_comes_back_byte_for_byte_and_loads_as_its_model(loft, folder, tmp_path):
    (folder / "2_Normalize").mkdir()
    (folder / "sub/deeper/run.sh").chmod(0o755)
    sizes = {name: len(data) for name, data in contents(folder).items() if data is not None}

    version = loft.push(folder, "m")
    written = loft.pull("m", out := tmp_path / "new" / "out")

    assert contents(out) == contents(folder)
    assert written == [out / name for name in sorted(sizes)]
    assert [path.name for path in written if os.access(path, os.X_OK)] == ["run.sh"]
    assert loft.files("m") == sizes
    assert version.size_bytes == version.sent_bytes == sum(sizes.values())
    assert_same(loft.load("m"), WEIGHTS)
    assert loft.files(loft.save("tree", WEIGHTS)) == {}


def test_only_the_tensors_and_files_that_changed_are_sent(loft, folder):
    loft.push(folder, "m")
    write_folder(folder, {"model.safetensors": WEIGHTS | {"b": floats(100, seed=2)}, "new": b"123"})
    assert loft.push(folder, "m").sent_bytes == 403


def test_a_weights_file_keeps_its_own_header_order_and_padding(loft, tmp_path):
    header = json.dumps({"b": entry("U8", [2], 3, 5), "a": entry("U8", [3], 0, 3)}, indent=3)
    odd = safetensors_bytes(header.encode(), b"12345")
    write_folder(tmp_path / "safetensors", {"model.safetensors": odd})
    (tmp_path / "gguf").mkdir()
    write_gguf(tmp_path / "gguf" / "m.gguf", {"a": floats(3), "b": floats(5, seed=1)})
    for kind in "safetensors", "gguf":
        version = loft.push(tmp_path / kind, kind)
        loft.pull(kind, tmp_path / "out" / kind)
        assert contents(tmp_path / "out" / kind) == contents(tmp_path / kind)
        assert version.size_bytes == version.sent_bytes == sum(loft.files(kind).values())


def test_components_in_subfolders_are_tensors_under_their_paths(loft, tmp_path):
    parts = {name: {"w": floats(4, seed=seed)} for seed, name in enumerate("abcde")}
    index = {"weight_map": {"w": "m-1.safetensors", "v": "m-2.safetensors"}}
    files = {
        "model_index.json": b"{}",
        "unet/diffusion_pytorch_model.safetensors": parts["a"],
        "vae/m.safetensors": parts["b"],
        "vae/m.fp16.safetensors": parts["c"],
        "text/m.safetensors.index.json": json.dumps(index).encode(),
        "text/m-1.safetensors": parts["d"],
        "text/m-2.safetensors": {"v": parts["e"]["w"]},
    }
    loft.pull(loft.push(write_folder(tmp_path / "in", files), "m"), tmp_path / "out")

    assert contents(tmp_path / "out") == contents(tmp_path / "in")
    tree = loft.load("m")
    assert set(tree) == {"unet", "vae/m.safetensors", "vae/m.fp16.safetensors", "text"}
    assert_same(tree["unet"], parts["a"])
    assert_same(tree["vae/m.fp16.safetensors"], parts["c"])
    assert_same(tree["text"], {"w": parts["d"]["w"], "v": parts["e"]["w"]})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_folder_with_no_weights_is_stored_and_its_pickle_is_not_run(loft, tmp_path):
    files = {"arguments.bin": pickle.dumps(Trap(str(tmp_path / "ran"))), "notes": b"text"}
    loft.pull(loft.push(write_folder(tmp_path / "in", files), "m"), tmp_path / "out")
    assert contents(tmp_path / "out") == files
    assert loft.load("m") == {}
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_model_loads_and_its_file_shares_the_tensors_bytes(loft, tmp_path):
    torch = needs.module("torch")
    (folder := tmp_path / "in").mkdir()
    torch.save({"w": torch.from_numpy(WEIGHTS["w"])}, folder / "pytorch_model.bin")

    version = loft.push(folder, "m")
    loft.pull("m", tmp_path / "out")

    assert_same(loft.load("m"), {"w": WEIGHTS["w"]})
    assert contents(tmp_path / "out") == contents(folder)
    assert version.sent_bytes <= version.size_bytes == loft.files("m")["pytorch_model.bin"]


def test_what_is_skipped_is_named(loft, cli, folder):
    write_folder(folder, {".env": b"x", ".git/HEAD": b"x", "runs/a": b"x", "sub/runs": b"x"})
    write_folder(folder, {"fsdp/.metadata": b"x", "fsdp/__0_0.distcp": b"x", "sub/.metadata": b""})
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")

    said = cli("push", folder, "m", "--exclude", "*.pt", "--exclude", "runs/").stderr

    skipped = {line.split()[1].rstrip(":") for line in said.splitlines()}
    assert skipped == {
        *(".env", ".git/", "runs/", "optimizer.pt", "sub/.metadata", "loop/", "dangling", "pipe")
    }
    added = {"sub/runs", "fsdp/.metadata", "fsdp/__0_0.distcp"}
    assert set(loft.files("m")) == set(FILES) - {"optimizer.pt"} | added
    assert "sub/runs" in cli("show", "m").stdout


def test_an_excluded_shard_is_not_stored_through_its_index(loft, tmp_path):
    index = json.dumps({"weight_map": {"w": "a.safetensors"}}).encode()
    files = {"model.safetensors.index.json": index, "a.safetensors": WEIGHTS}
    version = loft.push(write_folder(tmp_path / "in", files), "m", exclude="*.safetensors")
    assert version.size_bytes == len(index)


def test_links_are_stored_as_what_they_lead_to(loft, folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in folder.iterdir():
        (snapshot / path.name).symlink_to(path)
    loft.pull(loft.push(snapshot, "m"), out := tmp_path / "out")
    assert contents(out) == contents(folder)
    assert not any(path.is_symlink() for path in out.rglob("*"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"unet/m.safetensors": safetensors_bytes({"w": entry("U8", [9], 0, 9)})}, "truncated"),
        ({os.fsdecode(b"\xff"): b""}, "not UTF-8"),
        ({"a\\..\\up": b""}, "not a plain path"),
    ],
    ids=["truncated", "undecodable", "escaping"],
)
def test_a_folder_that_could_not_come_back_whole_is_refused(loft, tmp_path, files, cause):
    with pytest.raises(InvalidInput, match=cause):
        loft.push(write_folder(tmp_path / "in", files), "m")
    assert loft.trees() == []


@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in ("../x", "a/../../x", "{tmp}/x", "C:/x", "C:", "\\x", "a\\..\\..\\x")),
        *([name] for name in ("", ".", "a//b", "a/", "a\0")),
        ["a", "a"],
        ["a", "a/b"],
    ],
    ids=repr,
)
def test_no_stored_name_leads_outside_the_folder(loft, tmp_path, names):
    source = write_folder(tmp_path / "in", {str(number): b"x" for number in range(len(names))})
    with Push(source).read() as encoded:
        for file, name in zip(encoded.manifest.folder.files, names, strict=True):
            file.path = name.format(tmp=tmp_path)
        with pytest.raises(InvalidInput, match=r"plain path|repeat|cannot also be"):
            Save(loft._session, describe_version("m", None, None)).now(encoded)
        with pytest.raises(InvalidInput, match=r"plain path|repeat|cannot also be"):
            unpack(encoded.manifest.folder, None, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_links_in_the_target_are_never_written_through(loft, folder, tmp_path):
    loft.push(folder, "m")
    outside = write_folder(tmp_path / "outside", {"precious": b"precious"})
    (out := tmp_path / "out").mkdir()
    (out / "config.json").symlink_to(outside / "precious")
    (out / "sub").symlink_to(outside)

    with pytest.raises(InvalidInput, match="is a link or a file where the version has a folder"):
        loft.pull("m", out)
    (out / "sub").unlink()
    loft.pull("m", out)

    assert contents(out) == contents(folder)
    assert contents(outside) == {"precious": b"precious"}


def test_an_interrupted_pull_leaves_nothing_and_a_second_fetches_only_changes(
    loft, folder, tmp_path
):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    loft.push(folder, "m")
    out = write_folder(tmp_path / "out", {"config.json": b"[]", "mine": b"mine"})
    for target in out, tmp_path / "absent" / "out":
        with pytest.raises(KeyboardInterrupt):
            loft.pull("m", target, progress=interrupt)
    assert contents(out) == {"config.json": b"[]", "mine": b"mine"}
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]

    loft.pull("m", out)
    (out / "config.json").write_bytes(b"[]")
    totals = []
    loft.pull("m", out, progress=lambda done, total: totals.append(total))
    assert totals == [2]
    assert contents(out) == contents(folder) | {"mine": b"mine"}


def test_files_outlive_the_collector_and_damage_to_one_is_named(start_server, folder, tmp_path):
    server = start_server()
    with server.connect() as loft:
        loft.push(folder, "old")
        loft.push(folder, "m")
        loft.delete("old", all_versions=True)
        loft.gc(empty_trash=True)
        loft.pull("m", tmp_path / "out")
        assert contents(tmp_path / "out") == contents(folder)

        marker = FILES["optimizer.pt"][:64]
        for blob in (server.data / "blobs").rglob("*"):
            if blob.is_file() and marker in (data := blob.read_bytes()):
                blob.chmod(0o600)
                blob.write_bytes(data.replace(marker, bytes(64)))
        assert [each.tensor for each in loft.fsck(deep=True)] == ["the file optimizer.pt"]
        with pytest.raises(CorruptData, match=r"optimizer\.pt"):
            loft.pull("m", tmp_path / "again")
        assert not (tmp_path / "again").exists()
        assert_same(loft.load("m"), WEIGHTS)


def test_a_background_push_outlives_its_folder_and_an_outage(start_server, folder, tmp_path):
    write_folder(folder, {f"many/{number}": b"%d" % number for number in range(200)})
    expected = contents(folder)
    server = start_server()
    with server.connect(spool=tmp_path / "spool", retry_s=60) as loft:
        trial = loft.trial("sweep", "a")
        server.stop()
        future = trial.push_async(folder, 7, metrics={"loss": 1.0})
        shutil.rmtree(folder)
        server.start()
        assert future.result().metrics == {"loss": 1.0}
        assert trial.restore(tmp_path / "checkpoint-{step}") == 7
    assert contents(tmp_path / "checkpoint-7") == expected


def test_an_offline_job_restores_from_the_spool(server, workspace, loft, folder, tmp_path):
    options = {"workspace": workspace, "offline": True, "spool": tmp_path / "spool"}
    with server.connect(**options) as offline, offline.trial("s", "a", resume="never") as trial:
        assert trial.restore(tmp_path / "out") is None
        size_bytes = trial.push(folder, 3).size_bytes
    with server.connect(**options) as offline, offline.trial("s", "a") as trial:
        assert trial.restore(tmp_path / "out") == 3
    assert contents(tmp_path / "out") == contents(folder)

    loft.upload(tmp_path / "spool")
    assert loft.get_trial("s", "a").latest().size_bytes == size_bytes


def test_restoring_is_resuming(loft, folder, tmp_path):
    with loft.trial("sweep", "a") as trial:
        first = trial.push(folder, 1)
        trial.log({"loss": 9.0}, step=3)
        trial.save({"w": np.ones(1)}, 3)
    with loft.trial("sweep", "a") as trial:
        with pytest.raises(InvalidInput, match="a tree, not pushed as a folder"):
            trial.restore(tmp_path / "out")
        assert trial.restore(tmp_path / "out", first) == 1
        trial.log({"loss": 1.0}, step=2)
    assert list(loft.scalars("sweep", "a", "loss").steps) == [2]


def test_ranks_with_separate_disks_make_one_folder(server, workspace, loft, folder, tmp_path):
    def push_both(step):
        with server.connect(workspace=workspace) as second:
            ranks = {"world_size": 2, "save_id": "job"}
            trials = loft.trial("s", "a"), second.trial("s", "a")
            future = trials[0].push_async(folder, step, rank=0, **ranks)
            try:
                trials[1].push(other, step, rank=1, **ranks)
            finally:
                future.exception()

    other = write_folder(tmp_path / "other", {"rng_state_1.pth": b"one", "config.json": b"{}"})
    (other / "sub").mkdir()
    push_both(1)
    loft.pull("s/a", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder) | contents(other)
    assert_same(loft.load("s/a"), WEIGHTS)

    write_folder(other, {"config.json": b"[]"})
    with pytest.raises(InvalidInput, match=r"different files at 'config\.json'"):
        push_both(2)
    with pytest.raises(NotFound):
        loft.version("s/a@2")


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_a_tree_and_comes_back_from_any_depth(loft, tmp_path):
    torch, dcp = needs.module("torch"), needs.module("torch.distributed.checkpoint")
    inner = (
        outer := write_folder(tmp_path / "in", {"config.json": b"{}"})
    ) / "pytorch_model_fsdp_0"
    dcp.save({"w": torch.from_numpy(WEIGHTS["w"])}, checkpoint_id=inner)
    expected = contents(inner)

    loft.pull(loft.push(outer, "outer"), tmp_path / "outer")
    assert contents(tmp_path / "outer") == contents(outer)

    with loft.trial("sweep", "a") as trial:
        future = trial.push_async(inner, 1)
        shutil.rmtree(inner)
    loft.pull(future.result(), tmp_path / "inner")
    assert contents(tmp_path / "inner") == expected
    assert_same(loft.load("sweep/a"), {"w": WEIGHTS["w"]})
