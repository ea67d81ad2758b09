import json
import os
import resource

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tensorloft import HostCallback, InvalidInput, NotFound
from tests.client.formats.files import assert_same, bits, floats, write_gguf

LAYERS = [{"w": floats(3, 4).T}, {"w": np.broadcast_to(floats(2), (3, 2))}]
STATE = {"model": {"layers": LAYERS}, "moments": {0: floats(2)}, "step": 7, "run": "a", "no": None}
FLAT = {
    "model.layers.0.w": LAYERS[0]["w"],
    "model.layers.1.w": LAYERS[1]["w"],
    "moments.0": floats(2),
}


def test_any_saved_tree_is_written_by_flat_names_with_its_plain_values(loft, tmp_path):
    loft.save("t", STATE, metadata={"lr": 0.1, "note": "first"})

    loft.pull("t", tmp_path / "t.SafeTensors")
    loft.pull("t", tmp_path / "t.npz")

    assert_same(load_file(tmp_path / "t.SafeTensors"), FLAT)
    with safe_open(tmp_path / "t.SafeTensors", "numpy") as file:
        assert file.metadata() == {"lr": "0.1", "note": "first", "step": "7", "run": "a"}
    plain = {"step": np.array(7), "run": np.array("a")}
    assert_same(dict(np.load(tmp_path / "t.npz")), FLAT | plain)


def test_a_part_is_written_by_names_from_there(loft, tmp_path):
    loft.save("t", STATE | {"schedule": HostCallback(abs)})
    loft.pull("t", tmp_path / "part.safetensors", path=("model", "layers"))
    loft.pull("t", tmp_path / "one.npy", path=("moments", 0))
    loft.pull("t", tmp_path / "one.npz", path=("moments", 0))

    assert list(load_file(tmp_path / "part.safetensors")) == ["0.w", "1.w"]
    assert bits(np.load(tmp_path / "one.npy")) == bits(floats(2))
    assert_same(dict(np.load(tmp_path / "one.npz")), {"arr_0": floats(2)})


def test_metadata_crosses_between_formats(loft, tmp_path):
    loft.push(write_gguf(tmp_path / "in.gguf", {"w": floats(2)}), "m")
    loft.push(*loft.pull("m", tmp_path / "m.safetensors"), "m")
    loft.push(*loft.pull("m", tmp_path / "m.gguf"), "m")
    assert loft.file_metadata("m") == {"general.architecture": "llama", "llama.block_count": "2"}


@pytest.mark.parametrize(
    ("tree", "name", "cause"),
    [
        ({"a.b": floats(1), "a": {"b": floats(1)}}, "t.npz", "both be named 'a.b'"),
        ({"w": np.zeros(1, ml_dtypes.bfloat16)}, "t.npz", r"'w'.*bfloat16.*use \.safetensors"),
        ({"w": np.zeros(1, np.complex128)}, "t.safetensors", r"'w'.*complex128.*use \.npz"),
        ({"w": np.zeros(1, np.uint8)}, "t.gguf", "'w'.*uint8"),
        ({"a": floats(1), "b": floats(1)}, "t.npy", "holds one array"),
        ({"f": HostCallback(abs)}, "t.safetensors", "'f' of t@1 is a host callback"),
        ({"raw": b"\xff"}, "t.safetensors", "the bytes at 'raw'"),
        ({"seed": 2**100}, "t.npz", "the int at 'seed'"),
        ({"__metadata__": floats(1)}, "t.safetensors", "reserves the name"),
        ({"a\0b": floats(1)}, "t.npz", "cannot be a name"),
        (floats(1), "t.pt", r"end it in \.safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_format_cannot_hold_is_named_and_nothing_is_written(
    loft, tmp_path, tree, name, cause
):
    with pytest.raises(InvalidInput, match=cause):
        loft.pull(loft.save("t", tree), tmp_path / "new" / name)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_pull_leaves_the_old_files_as_they_were(loft, tmp_path):
    loft.save("t", {"a": floats(4), "b": floats(4)})
    old = {path: path.read_bytes() for path in loft.pull("t", tmp_path, shard_bytes=16)}
    loft.save("t", {"a": floats(4, seed=1), "b": floats(4, seed=2)})

    def interrupt(done_bytes, total_bytes):
        if done_bytes == total_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loft.pull("t", tmp_path, shard_bytes=16, progress=interrupt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


def test_a_failed_write_is_a_typed_error_and_leaves_nothing(loft, tmp_path):
    loft.save("t", floats(3_000_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(InvalidInput, match=r"cannot write in .*File too large"):
            loft.pull("t", tmp_path / "t.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(NotFound):
        loft.pull("absent", tmp_path / "t.npz")
    assert list(tmp_path.iterdir()) == []


def test_a_replaced_file_keeps_its_mode_and_a_links_target_is_untouched(loft, tmp_path):
    (blob := tmp_path / "blob").write_bytes(b"cached")
    blob.chmod(0o600)
    (link := tmp_path / "t.npy").symlink_to(blob)
    loft.pull(loft.save("t", floats(2)), link)
    assert (blob.read_bytes(), os.stat(link).st_mode & 0o777) == (b"cached", 0o600)


def test_the_commands_push_show_and_pull(cli, tmp_path):
    names = ["model.embed_tokens.weight", "model.layers.2.mlp.up_proj.weight", "lm_head.weight"]
    tensors = dict.fromkeys([*names, "\x1b[31m[bold]"], floats(2, 3))
    save_file(tensors, source := tmp_path / "tiny.safetensors")

    assert "Stored tiny@1" in cli("push", source, "--step", 5).stdout
    shown = cli("show", "tiny").stdout
    rows = json.loads(cli("show", "tiny@1", "--json").stdout)
    cli("pull", "tiny", tmp_path / "out.safetensors")

    assert [line.split()[0] for line in shown.splitlines()[-4:]] == [*names, r"\x1b[31m[bold]"]
    assert "Step      5" in shown
    assert [row["name"] for row in rows] == list(tensors)
    assert (rows[0]["shape"], rows[0]["dims"], rows[0]["type_id"]) == ([2, 3], [3, 2], 0)
    assert (tmp_path / "out.safetensors").read_bytes() == source.read_bytes()


def test_the_commands_take_a_part_and_a_shard_size_and_show_plain_values(loft, cli, tmp_path):
    loft.save("t", {"a.b": STATE})
    cli("pull", "t", tmp_path, "--path", "a.b.model.layers", "--shard-size", " 0.05 kB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())

    assert list(index["weight_map"]) == ["0.w", "1.w"]
    assert cli("show", "t").stdout.splitlines()[-1].split() == ["a.b.step", "7"]
    failed = cli("pull", "t", tmp_path / "t.npz", "--path", "a.c", check=False)
    assert failed.returncode == 1
    assert "holds 'a.b'" in failed.stderr


def test_one_file_is_not_written_beside_older_shards(loft, tmp_path):
    loft.save("t", {"a": np.ones(6), "b": np.ones(6)})
    written = loft.pull("t", tmp_path, shard_bytes=48)
    with pytest.raises(InvalidInput, match="would read the existing shards"):
        loft.pull("t", tmp_path)
    assert set(tmp_path.iterdir()) == set(written)
