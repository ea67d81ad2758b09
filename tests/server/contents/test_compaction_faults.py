"""Compaction that is killed or fails at each step, and that runs among everything else."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tensorloft
from tensorloft._transport.lanes.choice import LANES
from tensorloft_server.contents.pieces import MAX_CHAIN
from tests.faults.conftest import new_faulty, sweep  # noqa: F401
from tests.server.contents.histories import all_load, history, layers, save_all
from tests.support.trees import blob_files, same


def test_a_compaction_loses_nothing_and_the_next_finishes_it(sweep):  # noqa: F811
    saved = {}

    def prepare(loft, number):
        """Leave one version to be made plain again, and one to be patched."""
        saved.clear()
        trees = history(3, 20_000, seed=number)
        saved.update(save_all(loft, trees[:2], f"t{number}"))
        loft.compact(f"t{number}")
        loft.alias(f"t{number}@1", "kept")
        saved.update(save_all(loft, trees[2:], f"t{number}"))

    def compact(loft, number):
        loft.compact(f"t{number}")

    for loft, number, _ in sweep.tries(compact, prepare):
        assert all_load(loft, saved)
        compact(loft, number)
        assert [bool(layers(loft, ref)) for ref in saved] == [False, True, False]
        assert all_load(loft, saved)
        loft.unalias(f"t{number}@kept")
        loft.delete(f"t{number}", all_versions=True, permanent=True)


@pytest.mark.parametrize("steps", [120, pytest.param(3000, marks=pytest.mark.soak)])
def test_the_store_agrees_with_a_model_while_another_caller_compacts(start_server, tmp_path, steps):
    server, chance, trees = start_server(), random.Random(5), history(30, 10_000)
    clients = [server.connect(lane=lane) for lane in LANES]
    saved, aliased, ended = {}, {}, threading.Event()

    def disturb():
        with server.connect() as other:
            while not ended.is_set():
                other.compact()
                other.gc(empty_trash=True)
                other.backup(tmp_path / "backup")

    with ThreadPoolExecutor(1) as threads:
        disturbing = threads.submit(disturb)
        try:
            for _ in range(steps):
                loft, name = chance.choice(clients), chance.choice("ab")
                action = chance.choice(["save"] * 3 + ["load", "delete", "alias", "compact"])
                if action == "save" or not saved:
                    saved |= save_all(loft, [chance.choice(trees)], name)
                    continue
                ref = chance.choice(list(saved))
                assert same(loft.load(ref), saved[ref])
                if action == "delete" and ref not in aliased.values():
                    loft.delete(ref)
                    del saved[ref]
                elif action == "alias":
                    aliased[ref[0]] = loft.alias(ref, "kept").ref
                elif action == "compact":
                    with suppress(tensorloft.NotFound):
                        loft.compact(name)
        finally:
            ended.set()
        disturbing.result()
    loft.compact()
    assert all_load(loft, saved) and loft.fsck(deep=True, trash=True) == []
    assert 1 < max(len(layers(loft, ref)) for ref in saved) <= 1 + MAX_CHAIN
    assert not any(layers(loft, ref) for ref in [*aliased.values(), "a", "b"])
    for name in aliased:
        loft.unalias(f"{name}@kept")
    for name in "ab":
        loft.delete(name, all_versions=True)
    loft.gc(empty_trash=True)
    assert blob_files(server.data) == []
    for each in clients:
        each.close()
