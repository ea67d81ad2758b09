"""Faults in real training are found at their step and tensor, and healthy runs raise no alarm."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorloft
from tests.support import needs

torch, _ = needs.module("torch"), needs.module("transformers")

from tests.server.programs import trainings  # noqa: E402
from tests.server.programs.trainings import LAYER, llama, train  # noqa: E402


@pytest.fixture
def trial(loft):
    with loft.trial("sweep", "a") as opened:
        yield opened


def found_in(trial):
    return [(each.kind, each.step, each.is_alarm) for each in trial.findings()]


def names(finding):
    return [path[-1] for path in finding.paths]


def test_full_fine_tuning_in_float32_has_no_finding(trial):
    train(trial, llama())
    assert trial.findings() == []


@pytest.mark.parametrize("rate", [1e-3, 2e-6])
def test_full_fine_tuning_in_bfloat16_has_only_a_note_on_its_norms(trial, rate):
    model = llama(torch.bfloat16)
    train(trial, model, optimizer=torch.optim.AdamW(model.parameters(), rate))
    [note] = trial.findings()
    assert (note.kind, note.is_alarm) == ("rounding", False)
    assert {name for name in model.state_dict() if "norm" in name} <= set(names(note))


def test_lora_on_a_frozen_model_has_no_finding(trial):
    needs.module("peft")
    train(trial, trainings.with_lora(llama()))
    assert trial.findings() == []


def test_a_resnet_with_batch_norm_has_no_finding(trial):
    model = trainings.resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    train(trial, model, trainings.brightest_channel_loss, optimizer=optimizer)
    assert trial.findings() == []


def test_a_frozen_backbone_is_only_a_note_though_its_buffers_change(trial):
    model = trainings.resnet()
    model.resnet.requires_grad_(False)
    train(trial, model, trainings.brightest_channel_loss)
    assert found_in(trial) == [("backbone", 8, False)]


def test_sparse_embeddings_raise_no_alarm(trial):
    model = trainings.recommender()
    train(trial, model, trainings.rating_loss, optimizer=torch.optim.Adagrad(model.parameters()))
    assert trial.findings() == []


def test_a_flax_model_has_no_finding(trial):
    linen, jax, optax = map(needs.module, ["flax.linen", "jax", "optax"])
    state_class = needs.module("flax.training.train_state").TrainState

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
            return x + linen.Dense(16)(linen.gelu(linen.Dense(32)(x)))

    model = linen.Sequential([linen.Dense(16), Block(), Block(), linen.Dense(1)])
    batches = torch.randn(48, 8, 4, 3, generator=torch.Generator().manual_seed(0)).numpy()
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, 12, 48)
    params = jax.jit(model.init)(jax.random.key(0), batches[0])
    state = state_class.create(apply_fn=None, params=params, tx=optax.adamw(rate))

    @jax.jit
    def update(state, x):
        def loss(params):
            return ((model.apply(params, x)[..., 0] - x.sum(-1).mean(1, keepdims=True)) ** 2).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    for step, batch in enumerate(batches, 1):
        state = update(state, batch)
        if step % 4 == 0:
            trial.save((state, jax.random.key(step)), step)
    assert trial.findings() == []


def test_the_first_nan_is_found(trial):
    model = llama()

    def fault(step, _):
        if step == 24:
            model.get_parameter(LAYER).grad[0, 0] = torch.nan

    train(trial, model, fault=fault)
    [finding] = trial.findings()
    assert (finding.kind, finding.step, finding.is_alarm) == ("nonfinite", 24, True)
    assert finding.paths[0] == ("model", LAYER)
    assert "at step 20 had none" in finding.message


def test_a_layer_whose_rate_jumps_is_found_and_retention_loses_nothing(loft, trial):
    model = llama()
    others = [each for name, each in model.named_parameters() if name != LAYER]
    groups = [{"params": [model.get_parameter(LAYER)]}, {"params": others}]

    def fault(step, optimizer):
        if step == 26:
            optimizer.param_groups[0]["lr"] *= 100

    train(trial, model, optimizer=torch.optim.AdamW(groups, 1e-3), fault=fault, keep_last=1)
    loft.gc()
    [finding] = trial.findings()
    assert (finding.kind, finding.step, names(finding)) == ("spike", 28, [LAYER])
    assert (finding.is_alarm, len(trial.versions())) == (True, 1)


def test_a_layer_that_the_optimizer_lacks_is_found_in_ranks_shards(loft, trial):
    model = llama()
    trained = [each for name, each in model.named_parameters() if "layers.1." not in name]

    def save_part(step, rank):
        shards = {}
        for name, each in model.state_dict().items():
            start = (rank * len(each) // 2, *[0] * (each.ndim - 1))
            shards[name] = tensorloft.Shard(each.chunk(2)[rank], start, tuple(each.shape))
        trial.save(shards, step, rank=rank, world_size=2, save_id=f"at {step}", keep_last=1)

    with ThreadPoolExecutor(2) as ranks:
        optimizer = torch.optim.AdamW(trained, 3e-3)
        train(
            trial,
            model,
            optimizer=optimizer,
            save=lambda step: list(ranks.map(save_part, [step] * 2, range(2))),
        )
    [finding] = trial.findings()
    assert (finding.kind, finding.step, finding.is_alarm) == ("frozen", 8, True)
    assert names(finding) == [name for name in model.state_dict() if "layers.1." in name]


def test_a_tensor_that_stops_training_is_found(trial):
    model = llama()

    def fault(step, _):
        if step > 20:
            model.get_parameter(LAYER).grad = None

    train(trial, model, fault=fault)
    [finding] = trial.findings()
    assert (finding.kind, finding.step, names(finding)) == ("frozen", 24, [LAYER])
    assert "since step 20" in finding.message


def test_a_model_of_which_only_the_small_tensors_train_is_found(trial):
    model = llama()
    small = [each for each in model.parameters() if each.ndim == 1]
    train(trial, model, optimizer=torch.optim.AdamW(small, 3e-3))
    [finding] = trial.findings()
    assert (finding.kind, finding.step) == ("frozen", 8)
    assert names(finding) == [name for name, e in model.state_dict().items() if e.ndim == 2]


def test_an_adapter_that_stays_zero_is_found_in_pushed_folders(trial, tmp_path):
    needs.module("peft")
    model = trainings.with_lora(llama())
    only_a = [each for name, each in model.named_parameters() if "lora_A" in name]

    def save(step):
        model.save_pretrained(tmp_path / str(step), save_embedding_layers=False)
        trial.push(tmp_path / str(step), step)

    train(trial, model, optimizer=torch.optim.AdamW(only_a, 3e-3), save=save)
    [finding] = trial.findings()
    assert (finding.kind, finding.step, finding.is_alarm) == ("zero_adapter", 4, True)
    assert [".lora_B." in name for name in names(finding)] == [True] * 8


def test_saving_a_stale_copy_is_found(trial):
    model, saved = llama(), {}

    def save(step):
        if step <= 16:
            saved.update(copy.deepcopy(model.state_dict()))
        trial.save({"model": saved, "epoch": torch.tensor([step / 8])}, step)

    train(trial, model, save=save)
    assert found_in(trial) == [("identical", 20, True)]
    assert "from step 16 to step 48" in trial.findings()[0].message
