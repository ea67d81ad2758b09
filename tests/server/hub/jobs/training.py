"""Stores a Trainer's checkpoint, a LoRA adapter with its base, and a two-rank DCP checkpoint.

It writes what each model held in memory to `expected.pt`.
"""

import multiprocessing

import peft
import tokenizers
import torch
import transformers
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, init_device_mesh

import tensorloft
from tensorloft.integrations.dcp import TensorloftWriter
from tensorloft.integrations.transformers import TensorloftCallback

TOKENS = torch.arange(8).reshape(1, 8)


def new_model():
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


def new_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")


def train(name, model):
    arguments = transformers.TrainingArguments(
        f"out-{name}", max_steps=2, learning_rate=0.01, use_cpu=True, disable_tqdm=True
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2,
        data_collator=transformers.default_data_collator,
        processing_class=new_tokenizer(),
        callbacks=[TensorloftCallback("sweep", name)],
    ).train()
    return model.state_dict()


def rank_of_two(rank):
    """Matrices of attention are cut by columns, as tensor parallelism cuts some."""
    distributed.init_process_group(
        "gloo", store=distributed.FileStore("store", 2), rank=rank, world_size=2
    )
    model = new_model()
    fully_shard(
        model,
        mesh=init_device_mesh("cpu", (2,)),
        shard_placement_fn=lambda each: Shard(1) if each.shape == (16, 16) else None,
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model(TOKENS + rank, labels=TOKENS).loss.backward()
    optimizer.step()
    state = {
        "model": torch.compile(model).state_dict(),
        "optimizer": get_optimizer_state_dict(model, optimizer),
    }
    dcp.save(state, storage_writer=TensorloftWriter("sweep/dcp", step=1))
    whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
    torch.save(whole, f"rank{rank}.pt")
    distributed.barrier()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_of_two, args=(rank,), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
        assert process.exitcode == 0

    with tensorloft.connect() as loft:
        base = new_model()
        base.save_pretrained("base")
        new_tokenizer().save_pretrained("base")
        loft.push("base", "org/base")
        base.name_or_path = base.config.name_or_path = "org/base"
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        expected = {"sweep/a": train("a", new_model()), "sweep/lora": train("lora", adapted)}
        loft.alias("sweep/a", "production")
        loft.publish("sweep/dcp", "team/model", path="model", files="org/base", shard_bytes=4096)
    torch.save(expected | {"team/model": torch.load("rank0.pt")}, "expected.pt")
