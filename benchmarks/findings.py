"""What measuring checkpoints for findings costs saves, beside a server that does not measure
them, and a trial's page as its model grows.
"""

import itertools
from collections.abc import Iterator

import numpy as np

import tensorloft
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row
from benchmarks.servers import Server

SAVES, TENSORS, TENSOR_VALUES = 4, 32, 1 << 18
CHECKPOINTS = 200


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server, server.connect() as loft:
        with bench.server("--no-measuring") as other, other.connect() as plain:
            savers = _saver("Measured", loft, True), _saver("--no-measuring", plain, False)
            measured, unmeasured = bench.race(*savers, warm_gib=0.25, least_s=45)
        work = (
            f"{SAVES} saves in a row of {TENSORS * TENSOR_VALUES * 4 / 1e6:.0f} MB of new weights"
        )
        yield Ratio(f"{work}, while they are measured", measured, unmeasured, target=1 / 1.05)

        few, many = bench.race(
            _page(server, loft, 100), _page(server, loft, 1000), warm_gib=0, least_s=1
        )
    work = f"A trial's page with its map of {CHECKPOINTS} checkpoints, of 1,000 tensors"
    yield Ratio(work, many, few)
    yield Bound(f"{work} against 100", many.median_s / few.median_s, 2, "times")


def _saver(name: str, loft: tensorloft.Loft, is_measured: bool) -> Contestant:
    """Each save follows the last at once, which is when measuring could be most in the way."""
    trial, steps = loft.trial("saves", "a"), itertools.count(1)
    weights = np.random.default_rng(0).standard_normal((TENSORS, TENSOR_VALUES), np.float32)
    tree = {f"layers.{number}.weight": each for number, each in enumerate(weights)}

    def save() -> list[tensorloft.Version]:
        saved = []
        for step in itertools.islice(steps, SAVES):
            weights[:, 0] = step
            saved.append(trial.save(tree, step, keep_last=1))
        return saved

    def check(saved: list[tensorloft.Version]) -> None:
        assert all(each.sent_bytes == weights.nbytes for each in saved)
        if is_measured:  # What is left would otherwise be done in the other contestant's time.
            assert trial.findings() == []
        loft.gc()

    return Contestant(name, save, check)


def _page(server: Server, loft: tensorloft.Loft, tensor_count: int) -> Contestant:
    """The tensors pass a few values around, which makes the run quick to store and to measure."""
    values = np.random.default_rng(0).standard_normal((101, 16, 16), np.float32)
    with loft.trial("pages", str(tensor_count)) as trial:
        for step in range(CHECKPOINTS):
            tree = {f"layers.{n}.w": values[(n + step) % len(values)] for n in range(tensor_count)}
            if step >= CHECKPOINTS // 2:
                tree["layers.7.w"] = tree["layers.7.w"] + 100
            trial.log({"loss": 1 / (step + 1)}, step)
            trial.save(tree, step, keep_last=2)
        findings = trial.findings()
        assert [each.step for each in findings] == [CHECKPOINTS // 2], findings

    def fetch() -> str:
        return server.page(f"/w/1/trials/{trial.id}")

    def check(page: str) -> None:
        assert f"{CHECKPOINTS} checkpoints measured" in page
        assert page.count(' spike" href') == 1

    return Contestant(f"{tensor_count:,} tensors", fetch, check)
