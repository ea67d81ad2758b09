import time

import numpy as np
import pytest

from tests.server.boards.visits import curve, request, visit
from tests.server.runs.launches import Run
from tests.support.server import wait_for


def board_of(loft, trial):
    return loft.boards.launch(trial_ids=[trial.id])


def wait_for_points(server, board, tag, count):
    def points():
        reply = visit(server, board, "data/plugin/scalars/scalars", run="a", tag=tag)
        return reply.status == 200 and len(reply.json()) == count and reply.json()

    return [(step, value) for _, step, value in wait_for(points, what=f"the curve {tag}")]


def test_a_board_shows_checkpoints_by_step_with_no_logging(server, loft):
    with loft.trial("sweep", "a") as trial:
        for step, w in (20, [6, 8]), (10, [0, 1]), (10, [3, 4]), (30, [np.nan, 2]):
            trial.save({"w": np.float32(w), "b": np.zeros(3), "count": np.int32(99)}, step=step)
        board = board_of(loft, trial)

        assert wait_for_points(server, board, "checkpoint_norm/w", 3)[1:] == [(20, 10), (30, 2)]
        wait_for(lambda: curve(server, board, tag="checkpoint_norm") == [5, 10, 2])
        assert curve(server, board, tag="checkpoint_nonfinite") == [0, 0, 1]
        assert curve(server, board, tag="checkpoint_nonfinite/b") == [0, 0, 0]
        route = "data/plugin/histograms/histograms"
        _, step, buckets = visit(server, board, route, run="a", tag="checkpoint_weights").json()[1]
        assert (step, buckets[0][0], buckets[-1][1]) == (20, 0, 8)
        assert sum(count for _, _, count in buckets) == 5
        listing = visit(server, board, "data/plugins_listing").json()
        assert all(listing[name]["enabled"] for name in ("scalars", "histograms", "distributions"))

        latest = trial.save({"w": np.float32([np.nan, np.inf])}, step=40)
        assert wait_for_points(server, board, "checkpoint_nonfinite/w", 4)[-1] == (40, 2)
        route = "data/plugin/distributions/distributions"
        assert len(visit(server, board, route, run="a", tag="checkpoint_weights/w").json()) == 4
        loft.delete(latest)
        assert len(curve(server, board, tag="checkpoint_norm")) == 4


def test_a_share_link_shows_nothing_of_checkpoints_unless_it_includes_weights(server, loft):
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1.0}, step=1)
        trial.save({"w": np.float32([3, 4])}, step=1)
    board = board_of(loft, trial)
    wait_for_points(server, board, "checkpoint_norm", 1)
    for weights in True, False:
        data = f"{loft.boards.share(board.id, weights=weights).url}data/plugin"
        assert b"loss" in request(f"{data}/scalars/tags").body
        for plugin in "scalars", "histograms", "distributions", "timeseries":
            assert (b"checkpoint_" in request(f"{data}/{plugin}/tags").body) == weights
        for route in (
            "histograms/histograms?tag=checkpoint_weights",
            "scalars/scalars?tag=checkpoint_norm",
        ):
            assert (request(f"{data}/{route}&run=a").status == 200) == weights


def test_a_board_leaves_out_the_checkpoints_that_a_resume_abandoned(server, loft):
    run = Run(loft)
    trial = loft.trial("sweep", "a")
    good, _ = [loft.save("sweep/a", {"w": np.float32([step])}, step=step) for step in (10, 30)]
    run.launch(good, begin_time=time.time()).log({20: 1}, at=time.time())
    loft.save("sweep/a", {"w": np.float32([40])}, step=40)

    points = wait_for_points(server, board_of(loft, trial), "checkpoint_norm/w", 2)
    assert points == [(10, 10), (40, 40)]


def test_a_model_of_hundreds_of_tensors_gives_a_few_series_beside_the_logged_ones(server, loft):
    kinds = ["attn.q", "attn.k", "attn.v", "attn.o", "mlp.up", "mlp.down", "norm"]
    tree = {f"layers.{n}.{kind}": np.full(4, n, np.float32) for n in range(60) for kind in kinds}
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1}, step=0)
        trial.save(tree, step=0)
    board = board_of(loft, trial)

    [(_, norm)] = wait_for_points(server, board, "checkpoint_norm/layers.*.mlp.up", 1)

    assert norm == pytest.approx(2 * np.linalg.norm(np.arange(60)))
    tags = visit(server, board, "data/plugin/scalars/tags").json()["a"]
    assert ("loss" in tags, len(tags)) == (True, 1 + 2 * (1 + len(kinds)))


def test_a_checkpoint_that_cannot_be_read_does_not_hold_up_the_board(
    small_server, small_loft, without_blobs
):
    with small_loft.trial("unreadable", "a") as trial:
        trial.save(np.float32([12, 5]), step=1)
        trial.findings()
        trial.save(np.float32([0.125, 99]), step=2)
    with without_blobs():
        board = board_of(small_loft, trial)
        assert wait_for_points(small_server, board, "checkpoint_norm", 1) == [(1, 13)]
    assert "could not be measured" in small_server.log()
