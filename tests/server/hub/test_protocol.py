"""The Hub's routes, as `huggingface_hub` uses them."""

import http.client
import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import tensorloft
from tensorloft_server.trees.repo_ids import repo_id
from tests.client.formats.files import (
    Q,
    assert_same,
    contents,
    floats,
    noise,
    write_folder,
    write_gguf,
)
from tests.support import needs
from tests.support.people import Visitor

hub = needs.module("huggingface_hub")
errors = needs.module("huggingface_hub.errors")

MODEL = {
    "config.json": b"{}",
    "model.safetensors": {"w": floats(3, 4), "b": floats(3, seed=1)},
    "empty": b"",
    "scheduler/scheduler_config.json": b"[]",
    "é %2F #?/a b.txt": b"odd",
}
STATE = ("optimizer.pt", "scheduler.pt", "rng_state_3.pth", "trainer_state.json", "global_step5/x")


def fetch(server, url, **headers):
    link = http.client.HTTPConnection(urlsplit(server.http).netloc, timeout=60)
    try:
        link.request("GET", url, headers={"Authorization": f"Bearer {server.token}", **headers})
        reply = link.getresponse()
        return reply.status, reply.read()
    finally:
        link.close()


def save_in_pieces(loft, name, tensors, cuts):
    """Save as ranks do, with each tensor cut at `cuts[name]`, a list of edges for each axis."""
    boxes = {k: list(itertools.product(*map(itertools.pairwise, cuts[k]))) for k in tensors}
    count = max(map(len, boxes.values()))

    def save(rank):
        tree = {}
        for key, whole in tensors.items():
            box = boxes[key][rank % len(boxes[key])]
            part = whole[tuple(slice(*each) for each in box)]
            tree[key] = tensorloft.Shard(part, tuple(low for low, _ in box), whole.shape)
        loft.save(name, tree, rank=rank, world_size=count, save_id="job")

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(save, range(count)))


def test_a_snapshot_has_the_model_and_no_state_of_training(loft, snapshot, tmp_path):
    expected = contents(write_folder(tmp_path / "model", MODEL))
    loft.push(write_folder(tmp_path / "model", dict.fromkeys(STATE, b"state")), "sweep/a")

    assert contents(Path(snapshot("sweep/a"))) == expected
    assert contents(Path(snapshot("sweep/a"))) == expected


def test_the_file_system_lists_and_reads_ranges(server, loft, endpoint, api, tmp_path):
    loft.push(folder := write_folder(tmp_path / "model", MODEL), "sweep/a", step=7)
    files = hub.HfFileSystem(endpoint=endpoint, token=server.token)

    assert files.ls("sweep/a/scheduler", detail=False) == [
        "sweep/a/scheduler/scheduler_config.json"
    ]
    assert sorted(files.find("sweep/a")) == sorted(f"sweep/a/{path}" for path in MODEL)
    assert files.glob("sweep/a@1/*.json") == ["sweep/a@1/config.json"]
    assert files.info("sweep/a/config.json", refresh=True)["size"] == 2
    assert not files.exists("sweep/a/optimizer.pt")
    with files.open("sweep/a/model.safetensors", revision="step=7", block_size=16) as file:
        file.seek(100)
        assert file.read(50) == (folder / "model.safetensors").read_bytes()[100:150]
    assert api.file_exists("sweep/a", "empty")


def test_a_revision_is_an_alias_a_number_a_step_or_a_commit(loft, api, snapshot):
    def value(revision):
        return load_file(f"{snapshot('sweep/a', revision=revision)}/model.safetensors")["w"][0]

    with loft.trial("sweep", "a") as trial:
        for step in 10, 20, 30:
            trial.save({"w": np.array([step])}, step=step)
    loft.alias("sweep/a@1", "production")
    first = api.model_info("sweep/a", revision="1").sha
    revisions = None, "production", "2", "step=20", first, "refs/heads/production"
    assert list(map(value, revisions)) == [30, 10, 20, 20, 10, 10]

    loft.alias("sweep/a@2", "production")
    loft.alias("sweep/a@1", "main")
    assert [value("production"), value(None)] == [20, 10]
    refs = api.list_repo_refs("sweep/a")
    assert [each.name for each in refs.branches + refs.tags] == ["main", "production", *"123"]
    assert refs.branches[0].target_commit == first

    loft.rename_trial("sweep", "a", "b")
    assert {api.model_info(e, revision=first).sha for e in ("sweep/a", "sweep/b")} == {first}


def test_what_is_missing_is_named(loft, api, endpoint, tmp_path):
    loft.save("a/b", {"w": floats(1)})
    gone = api.model_info("a/b", revision=str(loft.save("a/b", {"w": floats(2)}).number)).sha
    loft.delete("a/b@2")
    loft.save("a/complex", {"w": np.ones(1, np.complex128)})
    for repo, revision, file, kind, cause in [
        ("a/c", "main", "x", errors.RepositoryNotFoundError, "no tree named"),
        ("_/a-0123456789ab", "1", "x", errors.RepositoryNotFoundError, "no tree has the repo id"),
        ("a/b", "prod", "x", errors.RevisionNotFoundError, "no alias 'prod'"),
        ("a/b", "step=é/1", "x", errors.RevisionNotFoundError, "is not a ref"),
        ("a/b", gone, "x", errors.RevisionNotFoundError, "has been deleted"),
        ("a/complex", "1", "x", errors.RevisionNotFoundError, "safetensors cannot hold"),
        ("a/b", "1", "config.json", errors.EntryNotFoundError, "has no 'config.json'"),
    ]:
        with pytest.raises(kind, match=cause):
            api.hf_hub_download(repo, file, revision=revision, cache_dir=tmp_path)
    with pytest.raises(errors.RepositoryNotFoundError, match="only the files of models"):
        api.dataset_info("a/b")
    with pytest.raises(errors.RepositoryNotFoundError):
        api.list_repo_commits("a/b")
    with pytest.raises(errors.HfHubHTTPError, match="read-only"):
        api.create_repo("a/new")
    with pytest.raises(errors.RepositoryNotFoundError, match="set HF_TOKEN"):
        api.hf_hub_download("a/b", "model.safetensors", cache_dir=tmp_path, token="hf_wrong")


def test_every_tree_has_a_repo_id(loft, snapshot):
    names = ["gpt2", "e/lr=0.1", "e/lr=0_1", "e/a/b", "e/.", "e/tree", "datasets/x", "_/gpt2", "é"]
    names += ["x" * 500, repo_id("é"), repo_id("é")[2:]]
    for number, name in enumerate(names):
        loft.save(name, np.array([number]))
    for number, repo in [*enumerate(map(repo_id, names)), (0, "gpt2")]:
        assert load_file(f"{snapshot(repo)}/model.safetensors")["arr_0"] == [number]
    assert list(map(repo_id, ["e/lr-3e-4", "gpt2", "e/lr=0.1"])) == [
        *("e/lr-3e-4", "_/gpt2", "_/e-lr-0-1-23a1414e49bc")
    ]


def test_a_saved_tree_is_served_without_its_optimizer(loft, snapshot):
    state = {"model": {"w": floats(2), "scaler": floats(1)}, "optimizer": {"m": floats(2, seed=1)}}
    loft.save("a/b", {**state, "rng_state": floats(4), "step": 3, "note": b"\xff" * 99_999})

    served = load_file(f"{snapshot('a/b')}/model.safetensors")
    assert_same(served, {"model.w": floats(2), "model.scaler": floats(1)})


def test_pushed_files_come_as_pull_writes_them(loft, snapshot, tmp_path):
    tensors = {"a": (noise(2, 34), Q.Q8_0), "b": floats(3), "c": floats(5, seed=1)}
    whole = write_gguf(tmp_path / "whole.gguf", tensors)
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    loft.push(whole, "a/whole")
    loft.push(tmp_path / "m-00001-of-00002.gguf", "a/split")
    shards = loft.pull(loft.save("m", MODEL["model.safetensors"]), f"{tmp_path}/in/", shard_bytes=1)
    loft.push(shards[-1], "a/shards")

    assert contents(Path(snapshot("a/whole"))) == {"model.gguf": whole.read_bytes()}
    for name in "a/split", "a/shards":
        assert len(loft.pull(name, f"{tmp_path}/{name}/")) > 1
        assert contents(Path(snapshot(name))) == contents(tmp_path / name)


def test_a_pickled_model_is_offered_as_safetensors_too(loft, api, tmp_path):
    torch = needs.module("torch")
    folder = write_folder(tmp_path / "in", {"config.json": b"{}"})
    torch.save({"w": torch.ones(2)}, folder / "pytorch_model.bin")
    loft.push(folder, "a/b")

    assert api.list_repo_files("a/b") == ["config.json", "model.safetensors", "pytorch_model.bin"]


def test_any_range_of_tensors_in_pieces_is_right(server, loft, workspace):
    tensors = {"rows": noise(9, 1 << 20), "columns": floats(1500, 1500), "grid": floats(4, 6, 3)}
    cuts = {
        "rows": [(0, 1, 9), (0, 1 << 20)],
        "columns": [(0, 1500), (0, 7, 900, 1500)],
        "grid": [(0, 1, 4), (0, 6), (0, 2, 3)],
    }
    save_in_pieces(loft, "a/b", tensors, cuts)
    url = f"/hub/{workspace}/a/b/resolve/main/model.safetensors"
    _, whole = fetch(server, url)
    assert_same(load(whole), tensors)

    size = len(whole)
    edges = [0, 1, 8, 9_000_000, 9_000_500, size - 1, *np.random.default_rng(0).choice(size, 4)]
    for first, last in itertools.combinations_with_replacement(sorted(edges), 2):
        assert fetch(server, url, Range=f"bytes={first}-{last}") == (206, whole[first : last + 1])
    assert fetch(server, url, Range="bytes=-5") == (206, whole[-5:])
    assert fetch(server, url, Range=f"bytes=5-{size * 2}") == (206, whole[5:])
    assert fetch(server, url, **{"Range": "bytes=5-", "If-Range": '"old"'}) == (200, whole)
    for wrong in f"bytes={size}-", "bytes=5-1", "lines=1", "bytes=1-2,4-5":
        assert fetch(server, url, Range=wrong)[0] == 416


def test_equal_files_are_cached_once(loft, api, tmp_path):
    for seed in 0, 1:
        loft.push(
            write_folder(tmp_path, MODEL | {"model.safetensors": {"w": floats(2, seed=seed)}}),
            "a/b",
        )
    one, two = (
        {
            each.path: each.blob_id
            for each in api.list_repo_tree("a/b", revision=e)
            if "." in each.path
        }
        for e in "12"
    )
    assert [path for path in one if one[path] != two[path]] == ["model.safetensors"]


def test_downloads_beyond_the_sending_threads_are_served(server, loft, workspace):
    loft.save("a/b", {"w": (weights := noise(24 << 20))})
    url = f"/hub/{workspace}/a/b/resolve/main/model.safetensors"
    with ExitStack() as stack:
        for _ in range(16):  # They read nothing, and so each keeps a thread.
            link = http.client.HTTPConnection(urlsplit(server.http).netloc)
            stack.callback(link.close)
            link.request("GET", url, headers={"Authorization": f"Bearer {server.token}"})
            stack.enter_context(link.getresponse())
        assert_same(load(fetch(server, url)[1]), {"w": weights})


def test_llama_cpp_can_send_a_token(server, loft, endpoint):
    loft.save("a/b", {})
    token = server.token.replace("tl_", "hf_")

    assert re.fullmatch("hf_[A-Za-z0-9]{34,253}", token)
    assert Visitor(server, token).get(f"{endpoint}/api/models/a/b/refs").status == 200


def test_commits_outlast_a_restore_and_are_not_given_out_again(start_server, tmp_path):
    def commits(server):
        with server.connect() as loft:
            loft.save("a/b", {"w": floats(2)})
        refs = Visitor(server, server.token).get("/hub/default/api/models/a/b/refs").json()
        return [each["targetCommit"] for each in refs["tags"]]

    server = start_server()
    [first] = commits(server)
    server.stop()
    copy = start_server(data=shutil.copytree(server.data, tmp_path / "restored"))
    original, restored = commits(server.start()), commits(copy)

    assert original[0] == restored[0] == first
    assert len({*original, *restored}) == 3


def test_compacted_bytes_are_served_and_damaged_ones_are_not(start_server):
    server, weights = start_server(), floats(1 << 20).round(1)
    url = "/hub/default/a/b/resolve/{}/model.safetensors".format
    with server.connect() as loft:
        for step in range(3):
            loft.save("a/b", {"w": np.concatenate([[np.float32(step)], weights])})
        assert loft.compact().compacted_piece_count
        assert_same(load(fetch(server, url(1))[1]), loft.load("a/b@1"))
        loft.save("a/b", {"w": noise(5 << 20)})

    blob = max((server.data / "blobs/packs").rglob("*"), key=lambda path: path.stat().st_size)
    blob.chmod(0o600)
    with blob.open("r+b") as file:
        file.seek(4 << 20)
        file.write(b"damage")
    with pytest.raises(http.client.IncompleteRead) as cut:
        fetch(server, url(4))
    status, text = fetch(server, url(4), Range=f"bytes={len(cut.value.partial)}-")
    assert (status, b"is damaged" in text, b"damage" in cut.value.partial) == (500, True, False)
