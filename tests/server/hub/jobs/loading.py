"""Loads what `training.py` stored, with Hugging Face's libraries alone."""

import importlib.util
import sys

import huggingface_hub
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

assert importlib.util.find_spec("tensorloft") is None

adapter = peft.PeftConfig.from_pretrained("sweep/lora")
base = AutoModelForCausalLM.from_pretrained(adapter.base_model_name_or_path)
models = {
    "sweep/a": AutoModelForCausalLM.from_pretrained("sweep/a", revision="production"),
    "sweep/lora": peft.PeftModel.from_pretrained(base, "sweep/lora", revision="step=2"),
    "team/model": AutoModelForCausalLM.from_pretrained("team/model", revision="1"),
}
for repo, expected in torch.load(sys.argv[1]).items():
    found = models[repo].state_dict()
    assert found.keys() == expected.keys(), repo
    for name, tensor in expected.items():
        assert found[name].numpy().tobytes() == tensor.numpy().tobytes(), (repo, name)
    assert not any("optimizer" in each for each in huggingface_hub.list_repo_files(repo))

# transformers 4 does not know the name that transformers 5 gives this class.
tokenizer = AutoTokenizer if huggingface_hub.__version__ >= "1" else PreTrainedTokenizerFast
assert tokenizer.from_pretrained("team/model")("hello").input_ids == [1]
assert huggingface_hub.HfFileSystem().read_text("team/model/config.json").startswith("{")
print(huggingface_hub.__version__)
