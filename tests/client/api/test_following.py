"""Filling a model in place, once and from each new version."""

import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensorloft
from tensorloft import Shard
from tests.support import needs
from tests.support.relay import Relay

SHAPE = 1100, 1024


def weights(seed=0):
    random = np.random.default_rng(seed)
    return {
        "big": random.standard_normal(SHAPE).astype(ml_dtypes.bfloat16),
        "layer": {"bias": random.standard_normal(5000, np.float32), "scale": np.array(1.5)},
        "empty": np.zeros((0, 3)),
    }


def step(tree, seed):
    """Change 1% of the values by their last bit, as a step of fine-tuning does."""
    random = np.random.default_rng(seed)
    for array in tree["big"], tree["layer"]["bias"]:
        words = array.reshape(-1).view(f"u{array.itemsize}")
        words[random.random(words.size) < 0.01] += 1
    return tree


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    return function(tree)


def blank(tree):
    return mapped(np.zeros_like, tree)


def bits(tree):
    return mapped(lambda array: array.tobytes(), tree)


def is_patch(follower):
    return 0 < follower.received_bytes < 0.04 * follower.version.size_bytes


class Recorder:
    """A lock that notes what a tree holds when it is taken and when it is given back."""

    def __init__(self, tree):
        self.tree, self.seen = tree, []

    def __enter__(self):
        self.seen.append(bits(self.tree))

    def __exit__(self, *exception):
        self.seen.append(bits(self.tree))


def test_load_into_fills_arrays_of_any_layout_and_replaces_other_values(loft):
    stored = np.arange(12.0).reshape(3, 4)
    version = loft.save("tree", {"part": {"a": stored, "b": stored, "step": 7, "rest": [1, 2]}})
    strided, swapped = np.zeros((4, 6)), np.zeros((3, 4), ">f8")
    target = {"a": strided.T[::2], "b": swapped, "step": 0, "rest": ...}

    assert loft.load_into(target, "tree", path="part") == version

    assert np.array_equal(strided.T[::2], stored)
    assert not strided.T[1::2].any()
    assert np.array_equal(swapped, stored)
    assert (target["step"], target["rest"]) == (7, ...)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"z": np.zeros(4)}, r"at z: .*shape \(3,\)"),
        ({"z": np.zeros(3, np.float32)}, "at z: .*cast=True"),
        ({"z": np.broadcast_to(0.0, 3)}, "at z: .*read-only"),
        ({"z": 0}, "at z: .*cannot be written in place"),
        ({"z": None}, "at z: .*the target lacks it"),
        ({"more": np.zeros(3)}, "at more: .*the version lacks it"),
    ],
)
def test_a_mismatch_names_its_key_and_changes_nothing(loft, change, cause):
    loft.save("tree", {"a": np.ones(3), "z": np.ones(3)})
    target = {"a": np.zeros(3), "z": np.zeros(3), **change}
    with pytest.raises(tensorloft.InvalidInput, match=cause):
        loft.load_into(target, "tree")
    assert not target["a"].any()


def test_jax_arrays_are_refused_with_the_remedy(loft):
    jax = needs.module("jax")
    with pytest.raises(tensorloft.InvalidInput, match=r"at w: .*like=tree"):
        loft.follow("tree", {"w": jax.numpy.zeros(3)})


@pytest.mark.parametrize("delta", [False, True])
def test_a_follower_joins_late_takes_patches_and_skips_to_the_newest(loft, delta):
    tree = weights()
    loft.save("policy", tree, delta=delta)
    model = blank(tree)
    lock = Recorder(model)
    with loft.follow("policy", model, lock=lock) as follower:
        assert follower.version is None
        for seeds in [1], [2], [3, 4]:
            before = bits(model)
            newest = [loft.save("policy", step(tree, seed), delta=delta) for seed in seeds][-1]
            assert follower.update(5) == follower.version == newest
            assert lock.seen[-2:] == [before, bits(tree)]
            assert is_patch(follower) == (seeds != [1])
        assert (follower.update(0), follower.received_bytes, len(lock.seen)) == (None, 0, 6)
    with pytest.raises(tensorloft.InvalidInput, match="closed"):
        follower.update(0)


def test_a_follower_waits_for_a_tree_that_does_not_exist_until_it_is_closed(loft):
    tree = weights()
    with ThreadPoolExecutor() as threads, loft.follow("policy", blank(tree)) as follower:
        assert follower.update(0.05) is None
        first = threads.submit(follower.update)
        assert loft.save("policy", tree) == first.result(60)
        second = threads.submit(follower.update)
        while not follower._news._call:
            loft.trees()
    assert second.result(60) is None


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_follower_that_casts_stays_exact_and_still_takes_patches(loft, dtype):
    tree = weights()
    model = mapped(lambda array: np.zeros(array.shape, dtype), tree)
    follower = loft.follow("policy", model, cast=True)
    for seed in range(3):
        loft.save("policy", step(tree, seed))
        follower.update(5)
        assert bits(model) == bits(mapped(lambda array: array.astype(dtype), tree))
    assert is_patch(follower)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("with_new_version", [False, True])
def test_a_follower_repairs_what_was_changed_behind_it(loft, order, with_new_version):
    tree = {**weights(), "frozen": np.arange(9.0).reshape(3, 3)}
    model = mapped(lambda array: np.zeros_like(array, order=order), tree)
    follower = loft.follow("policy", model)
    loft.save("policy", tree)
    follower.update(5)

    model["big"][1000, 3] = model["frozen"][1, 2] = 99
    model["layer"]["bias"] = np.zeros(5000, np.float32)
    version = loft.save("policy", step(tree, 1)) if with_new_version else None

    assert follower.update(0) == version
    assert bits(model) == bits(tree)


def test_a_follower_goes_back_with_an_alias_and_when_the_newest_is_deleted(loft):
    tree = weights()
    first, first_bits = loft.save("policy", tree), bits(tree)
    second = loft.save("policy", step(tree, 1))
    loft.alias(second, "production")
    models = {ref: blank(tree) for ref in ("policy", "policy@production")}
    followers = [loft.follow(ref, model) for ref, model in models.items()]
    assert [each.update(5) for each in followers] == [second, second]

    loft.alias(first, "production")
    loft.delete(second)

    assert [each.update(5) for each in followers] == [first, first]
    assert [bits(each) for each in models.values()] == [first_bits, first_bits]


def test_a_version_that_does_not_match_leaves_a_follower_where_it_was(loft):
    tree = weights()
    model, first = blank(tree), loft.save("policy", {"model": tree})
    follower = loft.follow("policy", model, path="model")
    follower.update(5)
    before = bits(model)

    loft.save("policy", {"other": 1})
    with pytest.raises(tensorloft.NotFound, match="nothing at model"):
        follower.update(5)
    loft.save("policy", {"model": {**step(tree, 1), "head": np.ones(2)}, "step": 1})
    with pytest.raises(tensorloft.InvalidInput, match="at head"):
        follower.update(5)
    assert (follower.version, bits(model)) == (first, before)

    model["head"] = np.zeros(2)
    assert follower.update(5).number == 3
    assert bits(model) == bits({**tree, "head": np.ones(2)})
    assert is_patch(follower)


def save_in_shards(loft, array, axis, save_id):
    def save(rank):
        start = [0, 0]
        start[axis] = rank * array.shape[axis] // 2
        shard = Shard(np.split(array, 2, axis)[rank], start, array.shape)
        return loft.save("policy", {"big": shard}, rank=rank, world_size=2, save_id=save_id)

    with ThreadPoolExecutor() as threads:
        list(threads.map(save, range(2)))


def test_a_follower_takes_ranks_shards_however_they_are_cut(loft):
    tree = weights()
    whole, top, middle = (np.zeros_like(tree["big"][:rows]) for rows in (1100, 550, 100))
    targets = whole, Shard(top, (0, 0), SHAPE), Shard(middle, (500, 0), SHAPE)
    followers = [loft.follow("policy", {"big": each}) for each in targets]
    patched = []
    for seed, axis in enumerate([0, 0, 1, 1]):
        big = step(tree, seed)["big"]
        save_in_shards(loft, big, axis, f"save-{seed}")
        assert all(each.update(5) for each in followers)
        assert list(map(bits, [whole, top, middle])) == list(
            map(bits, [big, big[:550], big[500:600]])
        )
        patched.append([is_patch(each) for each in followers[:2]])
    assert patched == [[False, False], [True, True], [False, False], [True, False]]


def test_values_that_all_changed_come_whole(loft):
    model = {"w": np.zeros(3 << 20, np.uint16)}
    follower = loft.follow("policy", model)
    for seed in range(2):
        tree = {"w": np.random.default_rng(seed).integers(0, 1 << 16, 3 << 20, np.uint16)}
        version = loft.save("policy", tree)
        follower.update(5)
        assert bits(model) == bits(tree)
    assert follower.received_bytes < 1.5 * version.size_bytes


def test_a_follower_survives_a_cut_link_a_restart_and_the_loss_of_its_base(start_server):
    server, tree = start_server(), weights()
    model = blank(tree)
    lock = Recorder(model)
    with Relay(server) as relay, relay.connect(retry_s=0) as far, server.connect() as loft:
        follower = far.follow("policy", model, lock=lock)
        states = [bits(model)]
        for seed, cut_after_bytes in enumerate([500_000, 5000]):
            version = loft.save("policy", step(tree, seed))
            relay.cut_at_bytes = relay.moved_bytes + cut_after_bytes
            assert follower.update(60) == version
            assert relay.cut_at_bytes == float("inf")
            states += [bits(tree)] * 2
        assert lock.seen == states[:-1]

        server.stop()
        assert follower.update(0.1) is None
        server.start()
        newest = loft.save("policy", step(tree, 5))
        for number in 1, 2:
            loft.delete(f"policy@{number}")
        server.cli("gc", "--empty-trash")
        assert follower.update(60) == newest
        assert bits(model) == bits(tree)


def test_followers_and_watches_go_on_when_the_store_is_put_back(start_server, tmp_path_factory):
    server, target = start_server(), {"w": np.zeros(3)}
    server.stop()
    backup = shutil.copytree(server.data, tmp_path_factory.mktemp("backup") / "data")
    with server.restart().connect() as loft, loft.follow("policy", into=target) as follower:
        watch = loft.watch("policy")
        lost = loft.save("policy", {"w": np.full(3, 1.0)})
        assert follower.update(timeout_s=30) == next(watch) == lost
        server.stop()
        shutil.rmtree(server.data)
        shutil.copytree(backup, server.data)
        server.restart()
        assert not watch._news.next().versions  # It has found the server again.
        again = loft.save("policy", {"w": np.full(3, 2.0)})
        assert again.ref == lost.ref
        assert follower.update(timeout_s=0) == again and list(target["w"]) == [2, 2, 2]
        assert next(watch) == again


def test_a_follower_whose_write_failed_claims_no_version_and_writes_it_again(loft):
    class Failing(dict):
        fails = True

        def __setitem__(self, key, value):
            if self.fails:
                raise RuntimeError("the device is lost")
            super().__setitem__(key, value)

    target = Failing(w=np.zeros(3), step=0)
    version = loft.save("policy", {"w": np.ones(3), "step": 7})
    with loft.follow("policy", into=target) as follower:
        with pytest.raises(RuntimeError, match="device"):
            follower.update(timeout_s=30)
        assert follower.version is None
        target.fails = False
        assert follower.update(timeout_s=30) == version and target["step"] == 7


def test_a_follower_goes_on_to_the_next_when_its_version_is_deleted_under_it(loft, monkeypatch):
    tree = weights()
    model = blank(tree)
    follower = loft.follow("policy", model)
    loft.save("policy", tree)
    follower.update(5)
    doomed, fill = loft.save("policy", step(tree, 1)), follower._fill

    def fill_too_late(download):
        if download.version == doomed:
            loft.save("policy", step(tree, 2))
            loft.delete(doomed)
        fill(download)

    monkeypatch.setattr(follower, "_fill", fill_too_late)
    assert follower.update(5).number == 3
    assert bits(model) == bits(tree)


def tied_model(torch, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(300, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 300)
    )
    model[2].weight = model[0].weight
    model.register_buffer("turned", torch.randn(3, 5).T)
    return model.bfloat16()


def assert_same(one, other):
    assert all(each.equal(other[name].to(each.dtype)) for name, each in one.items())


@pytest.mark.parametrize("kind", ["module", "state dict", "inference mode", "cast"])
def test_a_torch_model_follows_in_place(loft, kind):
    torch = needs.module("torch")
    trained = tied_model(torch, 0)
    with torch.inference_mode(kind == "inference mode"):
        model = tied_model(torch, 1).to(torch.float32 if kind == "cast" else torch.bfloat16)
    weight, address = model[0].weight, model[0].weight.data_ptr()
    target = model.state_dict() if kind == "state dict" else model
    follower = loft.follow("policy", target, cast=kind == "cast", lock=threading.Lock())
    for row in range(3):
        trained[0].weight.data[row] += 1
        trained.turned += 1
        trained[1].num_batches_tracked += 1
        loft.save("policy", trained.state_dict())
        follower.update(5)
        assert_same(model.state_dict(), trained.state_dict())
    assert is_patch(follower)
    assert model[0].weight is model[2].weight is weight
    assert (weight.data_ptr(), weight.requires_grad) == (address, True)


def test_tied_weights_need_one_stored_tensor_and_refuse_two_that_differ(loft):
    torch = needs.module("torch")
    state, model = tied_model(torch, 0).state_dict(), tied_model(torch, 1)
    loft.save("untied", {**state, "2.weight": state["2.weight"] + 1})
    loft.save("headless", {name: each for name, each in state.items() if name != "2.weight"})
    with pytest.raises(tensorloft.InvalidInput, match="untie"):
        loft.load_into(model, "untied")
    stale_loss = model[0].weight.square().sum()

    loft.load_into(model, "headless")

    assert_same(model.state_dict(), state)
    with pytest.raises(RuntimeError, match="inplace"):
        stale_loss.backward()


def test_a_module_that_cannot_be_written_is_refused(loft):
    torch = needs.module("torch")
    copying = torch.nn.Linear(2, 2)
    copying.register_state_dict_post_hook(
        lambda module, state, *_: state.update(bias=state["bias"].clone())
    )
    for module, cause in (copying, "a copy"), (torch.nn.Linear(2, 2, device="meta"), "to_empty"):
        with pytest.raises(tensorloft.InvalidInput, match=cause):
            loft.load_into(module, "anything")


def test_a_dtensor_is_filled_through_its_local_shard(loft):
    torch = needs.module("torch")
    tensors = needs.module("torch.distributed.tensor")
    fake = needs.module("torch.testing._internal.distributed.fake_pg")
    stored = torch.arange(24.0).view(6, 4)
    loft.save("policy", {"w": stored})
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=fake.FakeStore())
    try:
        mesh = tensors.init_device_mesh("cpu", (2,))
        target = tensors.DTensor.from_local(torch.zeros(3, 4), mesh, [tensors.Shard(0)])
        loft.load_into({"w": torch.nn.Parameter(target)}, "policy")
        assert target.to_local().equal(stored[3:])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "wrapped", ["_orig_mod.0.{}", "module.0.{}", "module._orig_mod.0.{}", "0._orig_mod.{}"]
)
def test_a_wrapped_model_fills_a_plain_one_and_the_reverse(loft, wrapped):
    for stored, own in (wrapped, "0.{}"), ("0.{}", wrapped):
        version = loft.save("model", {stored.format("w"): np.ones(2), stored.format("n"): 7})
        target = {own.format("w"): np.zeros(2), own.format("n"): 0}
        loft.load_into(target, version)
        assert (target[own.format("w")].tolist(), target[own.format("n")]) == ([1, 1], 7)


def test_keys_are_never_paired_by_a_guess(loft):
    loft.save("model", {"module.w": np.ones(1), "w": np.full(1, 2.0)})
    loft.load_into(target := {"module.w": np.zeros(1), "w": np.zeros(1)}, "model")
    assert [each.item() for each in target.values()] == [1, 2]
    with pytest.raises(tensorloft.InvalidInput, match="the target lacks it"):
        loft.load_into({"_orig_mod.w": np.zeros(1)}, "model")


def test_any_other_prefix_is_named(loft):
    plain, prefixed = {"0.w": np.ones(1)}, {"base.model.0.w": np.ones(1)}
    for stored, own, side in (prefixed, plain, "version"), (plain, prefixed, "(target|`like`)"):
        version, cause = loft.save("model", stored), f"{side} have the prefix 'base.model.'"
        with pytest.raises(tensorloft.InvalidInput, match=cause):
            loft.load_into(own, version)
        with pytest.raises(tensorloft.InvalidInput, match=cause):
            loft.load(version, like=own)


def test_a_modules_extra_state_in_a_buffer_is_stored_and_set(loft):
    torch = needs.module("torch")

    class Scaled(torch.nn.Linear):
        scale = b"unset"

        def get_extra_state(self):
            return io.BytesIO(self.scale)

        def set_extra_state(self, state):
            self.scale = state.read()

    trained, filled, loaded = (torch.nn.Sequential(Scaled(2, 2)) for _ in range(3))
    trained[0].scale = b"\0\1"
    version = loft.save("model", trained.state_dict())
    loft.load_into(filled, version)
    loaded.load_state_dict(loft.load(version, like=loaded.state_dict()))
    for model in filled, loaded:
        assert model[0].scale == b"\0\1"
        assert model[0].weight.equal(trained[0].weight)
