import io
import json
import os
import pickle
import sys

import pytest
from safetensors import safe_open

from tensorloft import InvalidInput
from tensorloft._formats.dcp import _MetadataUnpickler, read_dcp
from tensorloft._formats.readers import read_weights
from tests.client.formats.files import read_all, safetensors_bytes
from tests.support import needs


class MakesAFolder:
    """Unpickling it runs code, whose effect can be seen."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def torch():
    return needs.module("torch")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_checkpoint_keeps_its_structure(loft, tmp_path, torch, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    state = {"model": model.state_dict(), "view": torch.arange(6).reshape(2, 3).T, "epoch": 4}
    torch.save(state, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)

    loaded = loft.load(loft.push(tmp_path / "last.ckpt", "m"), framework="torch")

    assert list(loaded["model"]) == list(state["model"])
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_pytorch_shards_become_safetensors_for_transformers(loft, tmp_path, torch):
    state = {"b": torch.ones(2), "a": torch.arange(3)}
    homes = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(state, 1)}
    for name, shard in homes.items():
        torch.save({name: state[name]}, tmp_path / shard)
    torch.save(MakesAFolder(tmp_path / "ran"), tmp_path / "training_args.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))

    (out,) = loft.pull(loft.push(tmp_path, "m"), tmp_path / "out.safetensors")

    with safe_open(out, "torch") as file:
        assert file.metadata() == {"format": "pt"}
        torch.testing.assert_close({name: file.get_tensor(name) for name in state}, state)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_that_would_run_code_is_refused(tmp_path, torch, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    state = {"w": MakesAFolder(tmp_path / "ran")}
    torch.save(state, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InvalidInput, match=r"it names \w+\.mkdir.*convert it to safetensors"):
        read_all(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_cut_short_is_refused(tmp_path, torch, zipped):
    torch.save(torch.ones(900), path := tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InvalidInput, match="truncated or damaged"):
        read_all(path)


def test_a_pytorch_file_overwritten_during_a_push_is_noticed(tmp_path, torch):
    torch.save(torch.ones(9000), tmp_path / "m.pt")
    with read_weights(tmp_path / "m.pt") as encoded:
        torch.save(torch.ones(1), tmp_path / "m.pt")
        with pytest.raises(InvalidInput, match="changed while it was being read"):
            list(encoded.sources[0].chunks())


def test_a_pytorch_that_is_absent_or_unsafe_is_not_used(tmp_path, torch, monkeypatch):
    torch.save(torch.ones(1), tmp_path / "m.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(InvalidInput, match=r"upgrade to 2\.6"):
        read_all(tmp_path / "m.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InvalidInput, match="install torch"):
        read_all(tmp_path / "m.pt")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("name", ["m.pkl", "m.pt", "m.safetensors"])
def test_any_other_pickle_is_refused_with_advice_whatever_its_name(tmp_path, name, protocol):
    for value in MakesAFolder(tmp_path / "ran"), {"w": [1.0]}, [1.0]:
        (tmp_path / name).write_bytes(pickle.dumps(value, protocol))
        with pytest.raises(InvalidInput, match=r"is a pickle.*`loft\.save`"):
            read_all(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_safetensors_file_named_like_a_pickle_is_read_as_what_it_is(tmp_path):
    (tmp_path / "m.bin").write_bytes(safetensors_bytes({}))
    assert read_all(tmp_path / "m.bin")[0].origin.format == "safetensors"


def test_damaged_dcp_metadata_is_refused_before_it_can_take_gigabytes(tmp_path):
    (tmp_path / "__0_0.distcp").write_bytes(b"data")
    (tmp_path / ".metadata").write_bytes(b"\x80\x04N" + pickle.LONG_BINPUT + b"\0\0\0\1.")
    with pytest.raises(InvalidInput, match=r"damaged \(it numbers more objects than it has"):
        read_dcp(tmp_path, print)


def test_a_wrong_frame_cannot_hide_an_opcode_from_that_check(tmp_path):
    # An unpickler that ends the frame inside the number takes the next length for LONG_BINPUT.
    hidden = b"\0\0\0\1.".ljust(pickle.LONG_BINPUT[0])
    frame = pickle.FRAME + (2).to_bytes(8, "little")
    data = b"\x80\x04" + frame + b"J1234" + pickle.SHORT_BINBYTES + pickle.LONG_BINPUT + hidden
    assert isinstance(pickle.load(io.BytesIO(data.replace(b"\0\1.", b"\0\0."))), int)
    assert _MetadataUnpickler(data + pickle.STOP, tmp_path).load() == hidden
