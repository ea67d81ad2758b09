"""Successive checkpoints of a real fine-tuning run: `python -m benchmarks.snapshots` makes them."""

import os
import tempfile
from collections.abc import Iterator
from itertools import count as count_from
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.workloads import MODEL, model_file

_WARM_UP_STEPS = 4
_TOKENS_PER_STEP = 32
_FIRST_RATE = 5e-6
_LEAST_CHANGED, _AIMED_CHANGED, _MOST_CHANGED = 0.01, 0.02, 0.03


def snapshots(count: int = 10) -> list[Path]:
    """Return bf16 safetensors files of `count` successive AdamW steps of the model, oldest first.

    Each differs from the one before in 1% to 3% of its values. They take 269 MB each, and are
    made once and kept in the user's cache folder.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "tensorloft" / "benchmarks" / "snapshots"
    # Two runs may round differently, so a series is one folder, and appears whole.
    names = [f"step-{step:03}.safetensors" for step in range(count)]
    found = sorted(folder.glob(f"series-*/{names[-1]}"))
    series = found[0].parent if found else _make_series(folder, names)
    return [series / name for name in names]


def _make_series(folder: Path, names: list[str]) -> Path:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (made := Path(scratch) / "made").mkdir()
        for name, weights in zip(names, _train(), strict=False):
            save_file(weights, made / name, metadata={"format": "pt"})
        return made.rename(folder / f"series-{len(names):03}-{Path(scratch).name}")


def _train() -> Iterator[dict[str, Any]]:
    """Yield the weights after each step past the warm-up, rounded to bf16."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    hf_hub_download(MODEL, "config.json")
    model = AutoModelForCausalLM.from_pretrained(model_file().parent).float()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokens = torch.tensor([tokenizer.encode(" ".join(topics["types"].split())).ids])
    masters = {name: parameter.data for name, parameter in model.named_parameters()}
    for master in masters.values():
        # Weights that start exactly on bf16 values hardly change for many steps, which would
        # flatter a patch. This fills the 16 bits that bf16 rounds away.
        bits = master.view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (master != 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_FIRST_RATE, fused=True)
    total = sum(master.numel() for master in masters.values())
    before = {name: master.bfloat16() for name, master in masters.items()}
    for step in count_from():
        batch = tokens[:, step * _TOKENS_PER_STEP :][:, :_TOKENS_PER_STEP]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        after = {name: master.bfloat16() for name, master in masters.items()}
        changed = sum(int((after[name] != before[name]).count_nonzero()) for name in after) / total
        # Adam's steps shrink as its averages fill, so the rate is steered.
        optimizer.param_groups[0]["lr"] *= _AIMED_CHANGED / changed
        if step >= _WARM_UP_STEPS:
            if not _LEAST_CHANGED <= changed <= _MOST_CHANGED:
                raise ValueError(f"step {step} changed {changed:.2%} of the values, not 1% to 3%")
            yield after
        before = after


if __name__ == "__main__":
    print(*snapshots(), sep="\n")
