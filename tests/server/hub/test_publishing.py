"""`publish`, and pulling some files of a folder."""

import html
import json
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from safetensors.numpy import load_file

from tensorloft import InvalidInput, NotFound
from tests.client.formats.files import assert_same, contents, floats, write_folder, write_gguf
from tests.support.people import Visitor

WEIGHTS = {"lm_head.weight": floats(4, 2), "model.module.weight": floats(2, 2, seed=1)}
SIDE = {"config.json": b"{}", "tokenizer.json": b"[]", "1_Pooling/config.json": b"1"}
OTHERS = {"model.safetensors": {"old": floats(1)}, "onnx/model.onnx": b"x", "onnx/config.json": b""}


@pytest.fixture
def base(loft, tmp_path):
    folder = write_folder(tmp_path / "base", SIDE | OTHERS | {"optimizer.pt": b"state"})
    loft.push(folder, "base")
    return folder


@pytest.fixture
def checkpoint(loft):
    wrapped = {f"module._orig_mod.{name}": value for name, value in WEIGHTS.items()}
    with loft.trial("sweep", "a") as trial:
        state = {"model": wrapped, "optimizer": {"m": floats(9)}, "epoch": 1}
        return trial.save(state, step=5, metrics={"loss": 0.5})


def test_a_part_becomes_a_model_folder(loft, base, checkpoint, snapshot, tmp_path):
    version = loft.publish(checkpoint, "team/model", path="model", files="base@1", shard_bytes=32)

    assert (version.sent_bytes, version.step, version.metrics) == (0, 5, {"loss": 0.5})
    assert version.inputs == ["sweep/a@1", "base@1"]
    assert version.metadata == {
        "published": {"from": "sweep/a@1", "path": "model", "files": "base@1"}
    }
    for name in "sweep/a", "base":
        loft.delete(name, all_versions=True, permanent=True)
    assert_same(loft.load(version), WEIGHTS)
    for _ in range(2):
        written = loft.pull(version, out := tmp_path / "out")
    assert loft.files(version) == {str(e.relative_to(out)): e.stat().st_size for e in written}
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(loft.files(version)) == {*SIDE, *index.values(), "model.safetensors.index.json"}
    assert_same({name: load_file(out / shard)[name] for name, shard in index.items()}, WEIGHTS)
    assert contents(Path(snapshot("team/model", revision="step=5"))) == contents(out)


def test_the_command_takes_files_from_a_folder(loft, cli, base, checkpoint):
    done = cli("publish", "sweep/a", "team/model", "--path", "model", "--files", base)

    assert "Skipped onnx/" in done.stderr
    assert set(loft.files("team/model")) == {*SIDE, "model.safetensors"}
    assert "model.safetensors" in cli("show", "team/model").stdout


def test_a_folder_lends_its_own_files_and_can_be_published_again(loft, base, tmp_path):
    again = loft.publish(loft.publish("base", "once"), "twice")
    assert set(loft.files(again)) == {*SIDE, "model.safetensors"}

    loft.push(gguf := write_gguf(tmp_path / "m.gguf", {"b": floats(3), "a": floats(5)}), "gguf")
    [pulled] = loft.pull(loft.publish("gguf", "team/gguf"), tmp_path / "out")
    assert pulled.read_bytes() == gguf.read_bytes()


def test_a_prefix_chooses_among_a_state_dicts_keys(loft):
    state = {f"net.{name}": value for name, value in WEIGHTS.items()} | {"loss.weight": floats(1)}
    loft.save("lightning", {"state_dict": state, "optimizer_states": [{"m": floats(1)}]})
    notices = []

    version = loft.publish("lightning", "m", path="state_dict.net", notice=notices.append)
    assert_same(loft.load(version), WEIGHTS)
    assert "state_dict.loss.weight" in notices[0]
    assert "no config.json" in notices[1]


def test_an_adapter_has_the_name_that_peft_reads(loft, tmp_path):
    folder = write_folder(tmp_path, {"adapter_config.json": b"{}"})
    loft.save("lora", {"q.lora_A.weight": floats(2), "q.lora_B.weight": floats(3)})
    version = loft.publish("lora", "m", files=folder, shard_bytes=1)
    assert set(loft.files(version)) == {"adapter_config.json", "adapter_model.safetensors"}

    with pytest.raises(InvalidInput, match="get_peft_model_state_dict"):
        loft.publish(loft.save("lora", {"q.lora_A.default.weight": floats(2)}), "m", files=folder)


def test_what_would_not_load_is_refused(loft, base, checkpoint, monkeypatch):
    monkeypatch.chdir(base.parent)
    loft.save("twins", {"w": floats(1), "_orig_mod.w": floats(1)})
    loft.save("complex", {"w": np.ones(1, np.complex128)})
    for ref, name, options, kind, cause in [
        (checkpoint, "m", {}, InvalidInput, "training state at 'optimizer.m'"),
        (checkpoint, "m", {"path": "modle"}, NotFound, "begin with 'model', 'optimizer'"),
        (checkpoint, "sweep/a", {"path": "model"}, InvalidInput, "trial's checkpoints"),
        (checkpoint, "m", {"path": "model", "files": "bsae"}, NotFound, "no tree named 'bsae'"),
        (checkpoint, "m", {"path": "model", "files": "./bsae"}, NotFound, "no file or folder"),
        (checkpoint, "m", {"path": "model", "files": "base"}, InvalidInput, "both a folder and"),
        (checkpoint, "m", {"path": "model", "files": "twins"}, InvalidInput, "no config"),
        ("twins", "m", {}, InvalidInput, "the same name"),
        ("complex", "m", {}, InvalidInput, "safetensors cannot hold"),
    ]:
        with pytest.raises(kind, match=cause):
            loft.publish(ref, name, **options)
    assert loft.trees("m") == []
    assert len(loft.versions("sweep/a")) == 1


def test_pull_includes_and_excludes_files(loft, cli, base, tmp_path):
    def pulled(ref, **options):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        written = {str(each.relative_to(out)) for each in loft.pull(ref, out, **options)}
        found = {path: data for path, data in contents(out).items() if data is not None}
        assert written == set(found)
        assert ref != "base" or found.items() <= contents(base).items()
        return written

    loft.publish("base", "published")
    assert pulled("base", include="*.json", exclude="onnx/") == set(SIDE)
    assert pulled("base", include=["onnx", "!*.json"]) == {"onnx/model.onnx"}
    assert pulled("published", exclude="*.safetensors") == set(SIDE)
    assert pulled("published", include="model.*") == {"model.safetensors"}
    cli("pull", "base", tmp_path / "cli", "--include", "*.pt", "--include", "/config.json")
    assert set(contents(tmp_path / "cli")) == {"optimizer.pt", "config.json"}
    with pytest.raises(InvalidInput, match="no file to pull"):
        pulled("base", include="*.jsno")
    with pytest.raises(InvalidInput, match="pass their path"):
        loft.pull("base", tmp_path / "m.safetensors", exclude="old")


def test_the_console_shows_the_lines_to_paste_and_every_file(server, loft, workspace, base):
    def page(name, ref, **query):
        address = f"/w/{workspace}/{name}?{urlencode({'ref': ref, **query})}"
        return html.unescape(Visitor(server, server.token).get(address).text)

    loft.publish("base", "e/lr=0.1")
    shown = page("hub", "e/lr=0.1")
    assert f"HF_ENDPOINT={server.http}/hub/" in shown
    assert 'from_pretrained("_/e-lr-0-1-23a1414e49bc", revision="1")' in shown
    assert "model.safetensors" in page("files", "e/lr=0.1")
    assert '"old"' in page("download", "e/lr=0.1", file="model.safetensors")
    assert "tensorloft publish saved@1" in page("hub", loft.save("saved", WEIGHTS).ref)
    assert "cannot hold" in page("hub", loft.save("complex", np.ones(1, complex)).ref)
