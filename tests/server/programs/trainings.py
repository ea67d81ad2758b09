"""Tiny models that really train, into which a test can put a fault."""

import torch
import transformers
from torch import nn

STEPS, EVERY = 48, 4
LAYER = "model.layers.2.mlp.up_proj.weight"


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=4, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def next_token_loss(model):
    """The text counts upwards in strides of 1 to 3."""
    tokens = (torch.randint(64, (8, 1)) + torch.randint(1, 4, (8, 1)) * torch.arange(12)) % 64
    return model(input_ids=tokens, labels=tokens).loss


def resnet():
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=3, **sizes)
    return transformers.ResNetForImageClassification(config)


def brightest_channel_loss(model):
    labels = torch.randint(3, (16,))
    images = torch.randn(16, 3, 16, 16) + nn.functional.one_hot(labels, 3)[..., None, None] / 2
    return model(pixel_values=images, labels=labels).loss


def recommender():
    """Each of its tables is used rarely, and in bursts."""
    torch.manual_seed(0)
    tables = nn.ModuleList(nn.Embedding(200, 8, sparse=True) for _ in range(4))
    return nn.ModuleDict({"embeddings": tables, "hidden": nn.Linear(8, 8), "out": nn.Linear(8, 1)})


def rating_loss(model):
    ids = torch.randint(200, (16,))
    used = [t for n, t in enumerate(model.embeddings) if torch.rand(()) < 0.5**n]
    guess = model.out(model.hidden(sum(table(ids) for table in used)).tanh())
    return (guess[:, 0] - ids % 2).square().mean()


def train(trial, model, loss_of=next_token_loss, *, optimizer=None, fault=None, save=None, **rule):
    """Train with a warm-up and a drop in rate. `fault(step, optimizer)` runs before each update."""
    torch.set_num_threads(1)
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, step / 12) * (0.1 if step >= 36 else 1)
    )
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model).backward()
        if fault:
            with torch.no_grad():
                fault(step, optimizer)
        optimizer.step()
        schedule.step()
        if step % EVERY:
            continue
        if save:
            save(step)
        else:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            trial.save({**state, "step": torch.tensor(step), "best": torch.inf}, step, **rule)
