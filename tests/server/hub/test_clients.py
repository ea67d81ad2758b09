"""Models load in programs that have no Tensorloft: transformers, PEFT, `hf` and llama.cpp."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.client.formats.files import floats, write_gguf
from tests.support import needs

pytestmark = pytest.mark.soak

JOBS = Path(__file__).with_name("jobs")
OLD = "huggingface_hub==0.36.2", "transformers==4.57.6", "tokenizers==0.22.2", "peft==0.18.1"


def run(*command, env, **options):
    env = {"PATH": os.environ["PATH"], "no_proxy": "127.0.0.1", "OMP_NUM_THREADS": "1", **env}
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=env,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_from_pretrained_gives_the_bits_that_were_trained(server, workspace, endpoint, tmp_path):
    needs.module("peft")
    job = {"TENSORLOFT_ADDRESS": server.address, "TENSORLOFT_TOKEN": server.token}
    job |= {"TENSORLOFT_WORKSPACE": workspace, "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    run(sys.executable, JOBS / "training.py", env=job | {"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path)
    install = "pip", "install", "--no-deps", "--python", sys.executable, "--target"
    run(needs.program("uv"), *install, tmp_path / "old", *OLD, env=os.environ)

    newest = needs.module("huggingface_hub").__version__
    for name, version in ("new", newest), ("old", "0.36.2"):
        (home := tmp_path / f"home-{name}").mkdir()
        # With -S, Python reads no .pth file, and so does not find this checkout.
        packages = os.pathsep.join([str(tmp_path / name), sysconfig.get_path("purelib")])
        env = {"HF_ENDPOINT": endpoint, "HF_TOKEN": server.token, "HOME": str(home)}
        env |= {"PYTHONPATH": packages, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        python = sys.executable, "-S"
        printed = run(*python, JOBS / "loading.py", tmp_path / "expected.pt", env=env, cwd=home)
        assert printed.split()[-1] == version
        download = "download", "team/model", "--local-dir", home / "model"
        run(*python, "-m", "huggingface_hub.cli.hf", *download, env=env)
        assert len(list(home.glob("model/model-*.safetensors"))) > 1


def test_llama_cpp_fetches_and_runs_a_gguf_file(server, loft, endpoint, tmp_path):
    program = needs.program("llama-completion")

    def describe(writer):
        writer.add_context_length(64)
        writer.add_embedding_length(32)
        writer.add_feed_forward_length(32)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))])
        writer.add_token_types([2, 3, 3, *[6] * 256])

    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    tensors = {f"blk.0.{name}.weight": floats(32, 32) for name in matrices}
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        tensors[f"{name}.weight"] = floats(32)
    tensors["token_embd.weight"] = floats(259, 32)
    loft.push(file := write_gguf(tmp_path / "m.gguf", tensors, blocks=1, describe=describe), "a/b")

    env = dict.fromkeys(["MODEL_ENDPOINT", "HF_ENDPOINT"], endpoint)
    env["HF_TOKEN"] = server.token.replace("tl_", "hf_")
    options = "-p", "a", "-n", 1, "-c", 64, "-no-cnv"
    run(program, "-hf", "a/b", *options, env=env | {"HOME": str(tmp_path)}, errors="replace")
    [fetched] = tmp_path.glob(".cache/**/snapshots/*/model.gguf")
    assert fetched.read_bytes() == file.read_bytes()
