"""What a test needs from the machine. Missing, it skips the test, or fails it when CI is set."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"the package {name} is not installed")


def program(name):
    return shutil.which(name) or missing(f"the program {name} is not on PATH")


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists() and os.environ.get("GITHUB_ACTIONS"):
        pytest.skip("the corpus is others' work, and is not published", allow_module_level=True)
    return path if path.exists() else missing(f"../shared/{relative} is not there")


def model_folder():
    """The folder of SmolLM2's `model.safetensors` and `config.json`, downloaded only in CI."""
    hub = module("huggingface_hub")
    for offline in (True, False) if os.environ.get("CI") else (True,):
        try:
            for name in "config.json", "model.safetensors":
                path = hub.hf_hub_download(MODEL, name, local_files_only=offline)
            return Path(path).parent
        except OSError:
            continue
    return missing(f"{MODEL} is not downloaded; run `hf download {MODEL}`")
