import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorloft import InvalidInput, NotFound
from tensorloft._formats.detect import default_name, is_checkpoint, main_files
from tensorloft._formats.readers import read_weights
from tests.client.formats.files import floats, read_all

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.mark.parametrize("name", ["m.safetensors", "m.GGUF", "pytorch_model.bin", "m.npz"])
@pytest.mark.parametrize("text", [POINTER, "\ufeff" + POINTER.replace("\n", "\r\n")], ids=len)
def test_a_git_lfs_pointer_is_refused_with_the_remedy(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    for path in tmp_path, tmp_path / name:
        assert is_checkpoint(path)
        with pytest.raises(InvalidInput, match=r"Git LFS pointer.*`git lfs pull`"):
            read_all(path)


def test_what_is_not_weights_is_refused_with_the_cause(tmp_path):
    with pytest.raises(NotFound, match="no file or folder"):
        read_all(tmp_path / "absent.gguf")
    with pytest.raises(InvalidInput, match="no file to store"):
        read_all(tmp_path)
    (tmp_path / "page.gguf").write_text("\n<!DOCTYPE html><title>Sign in</title>")
    (tmp_path / "notes.txt").write_text("these are not weights")
    os.mkfifo(tmp_path / "pipe.gguf")
    causes = {"page.gguf": "web page", "notes.txt": "no known format", "pipe.gguf": "not a regular"}
    for name, cause in causes.items():
        with pytest.raises(InvalidInput, match=cause):
            read_all(tmp_path / name)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "adapter.safetensors", "pytorch_model.bin"],
        ["model.safetensors.index.json", "consolidated.safetensors"],
        ["w.safetensors", "optimizer.pt", "rng_state.pth"],
        ["pytorch_model.bin", "training_args.bin"],
        ["q-00001-of-00002.gguf", "q-00002-of-00002.gguf", "README.md"],
    ],
    ids=lambda names: names[0],
)
def test_a_folder_stands_for_its_model(tmp_path, names):
    assert main_files(tmp_path / name for name in names) == [tmp_path / names[0]]


def test_logs_are_not_taken_for_a_checkpoint(tmp_path):
    (events := tmp_path / "events.out.tfevents.1.host").write_bytes(b"\x18" + bytes(7) + b"{\x7f")
    (config := tmp_path / "config.json").write_text("{}")
    assert not any(map(is_checkpoint, (tmp_path, events, config, tmp_path / "absent")))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a/Qwen2.5-Q4_K_M.GGUF", "Qwen2.5-Q4_K_M"),
        ("qwen-00001-of-00003.gguf", "qwen"),
        ("model.safetensors.index.json", "model"),
        ("net@best.pt", "net-best"),
    ],
)
def test_a_tree_is_named_after_its_file(path, name):
    assert default_name(path) == name


def test_a_tree_is_named_after_its_folder(tmp_path, monkeypatch):
    (tmp_path / "smol-1.5").mkdir()
    monkeypatch.chdir(tmp_path / "smol-1.5")
    assert default_name(".") == default_name("../smol-1.5/") == "smol-1.5"


def test_a_file_replaced_during_a_push_is_not_mixed_with_its_successor(tmp_path):
    save_file({"w": floats(4)}, path := tmp_path / "m.safetensors")
    save_file({"v": floats(4, seed=1)}, tmp_path / "next")
    with read_weights(path) as encoded:
        (tmp_path / "next").replace(path)
        with pytest.raises(InvalidInput, match="changed while it was being read"):
            list(encoded.sources[0].chunks())


def test_importing_once_adds_a_version_only_for_new_content(loft, tmp_path):
    np.save(path := tmp_path / "w.npy", floats(4))
    first = loft.push(path, "w", unless_stored=True)
    assert loft.push(path, "w", unless_stored=True).ref == first.ref
    np.save(path, floats(5))
    assert loft.push(path, "w", unless_stored=True).number == 2
