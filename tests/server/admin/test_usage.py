"""Usage counts everything, says whose it is, and is what a quota bounds."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorloft import InvalidInput, QuotaExceeded, Shard
from tests.support.people import new_person
from tests.support.trees import MIB, noise, same

SLACK = 64 << 10
"""For manifests and points."""


def about(size_bytes):
    return pytest.approx(size_bytes + SLACK / 2, abs=SLACK / 2)


def usage(loft, workspace):
    return next(each for each in loft.usage() if each.workspace == workspace)


def by(loft, workspace, what):
    rows = (each for each in loft.usage_by(what) if each.workspace == workspace)
    return [(each.name, each.version_count, each.version_bytes, each.series_bytes) for each in rows]


def picture(seed):
    """Its PNG has a little over 3 * 128 * 128 bytes."""
    return np.random.default_rng(seed).integers(0, 256, (128, 128, 3), np.uint8)


def test_bytes_move_from_use_to_the_trash_to_garbage_and_out(loft, workspace):
    shared = noise(0, MIB)
    for seed in 1, 2, 3:
        loft.save("t", [shared, noise(seed, 2 * MIB)])
    loft.delete("t@1"), loft.delete("t@2", permanent=True)
    found = usage(loft, workspace)
    assert (found.version_count, found.live_bytes, found.stored_bytes) == (1, 3 * MIB, 7 * MIB)
    assert (found.used_bytes, found.trash_bytes) == (about(3 * MIB), about(2 * MIB))
    assert found.garbage_bytes == 2 * MIB and found.catalog_bytes > 0
    loft.gc(empty_trash=True)
    found = usage(loft, workspace)
    assert (found.stored_bytes, found.trash_bytes, found.garbage_bytes) == (3 * MIB, 0, 0)


def test_images_points_and_long_strings_are_counted(loft, workspace):
    with loft.trial("sweep", "a") as trial:
        for step in range(20):
            trial.log_image("sample", picture(step), step=step)
        for step in range(10_000):
            trial.log({"loss": step**0.5}, step=step)
    loft.save("t", {"text": "x" * MIB})
    found = usage(loft, workspace)
    assert found.media_bytes == about(20 * 3 * 128**2) and found.catalog_bytes > 10_000 * 8
    assert found.used_bytes == found.media_bytes + found.catalog_bytes + found.live_bytes
    assert found.used_bytes > found.media_bytes + MIB
    loft.delete_experiment("sweep"), loft.delete("t@1")
    after = usage(loft, workspace)
    assert (after.used_bytes, after.trash_bytes) == (0, found.used_bytes)


def test_usage_is_told_by_user_experiment_and_tree(server, loft, workspace, cli):
    ada, shared = new_person(server, roles={workspace: "editor"}), noise(0, MIB)
    loft.save("base", shared)
    loft.delete(loft.save("deleted", noise(1, MIB)))
    with server.connect(token=ada.token, workspace=workspace) as hers:
        with hers.trial("sweep", "a") as trial:
            for step in 1, 2:
                trial.save([shared, noise(step + 1, MIB)], step=step)
                trial.log_image("sample", picture(step), step=step)
        assert {each.workspace for each in hers.usage_by("user")} == {workspace}
        assert hers.disk_usage().database_bytes is None
    of_trial, base = (2, about(3 * MIB), about(2 * 3 * 128**2)), (1, about(MIB), 0)
    assert by(loft, workspace, "user") == [(ada.name, *of_trial), ("admin", *base)]
    assert by(loft, workspace, "experiment") == [("sweep", *of_trial), ("", *base)]
    assert by(loft, workspace, "tree") == [("sweep/a", *of_trial[:2], 0), ("base", *base)]
    with pytest.raises(InvalidInput, match="user, experiment, tree"):
        loft.usage_by("colour")

    rows = json.loads(cli("usage", "--by", "user", "--json").stdout)
    assert next(r["used_bytes"] for r in rows if r["user"] == ada.name) > 3 * MIB
    assert "sweep/a" in cli("usage", "--by", "Tree").stdout
    assert "database takes" in cli("usage").stdout


def test_a_quota_is_set_listed_and_lifted(cli, loft, workspace):
    for size, stored in ("1.5 GiB", 3 << 29), ("0", 0), ("None", None):
        cli("workspace", "quota", workspace, size)
        assert json.loads(cli("workspace", "list", "--json").stdout)[-1]["quota_bytes"] == stored
        assert usage(loft, workspace).quota_bytes == stored
    assert "not a size" in cli("workspace", "quota", workspace, "lots", check=False).stderr
    with pytest.raises(InvalidInput):
        loft.access.set_quota(-1, workspace=workspace)


@pytest.mark.parametrize("lane", ["auto", "http", "grpc"])
def test_past_the_quota_saves_are_refused_until_something_is_deleted(server, workspace, lane):
    with server.connect(workspace=workspace, lane=lane) as loft:
        loft.access.set_quota(25 * MIB, workspace=workspace)
        for seed in 0, 1:
            loft.save("t", noise(seed, 10 * MIB))
        with pytest.raises(QuotaExceeded, match=f"{workspace}.*raise the quota"):
            loft.save("t", noise(2, 10 * MIB))
        with pytest.raises(QuotaExceeded):
            loft.compute("t + 1", {"t": "t"}, save_as="u")
        assert loft.save("copy", noise(1, 10 * MIB)).sent_bytes == 0
        assert len(loft.versions("t")) == 2 and same(loft.load("t"), noise(1, 10 * MIB))

        loft.delete("t@1")
        loft.access.set_quota(15 * MIB, workspace=workspace)
        for evade in lambda: loft.undelete("t@1"), lambda: loft.save("t", noise(0, 10 * MIB)):
            with pytest.raises(QuotaExceeded):
                evade()
        loft.access.set_quota(25 * MIB, workspace=workspace)
        loft.save("t", noise(2, 10 * MIB))
        assert loft.trash() == []


def test_a_recent_count_does_not_let_bytes_in_from_the_trash(loft, workspace):
    loft.delete(loft.save("t", noise(0, 4 * MIB)))
    loft.access.set_quota(3 * MIB, workspace=workspace)
    loft.save("t", noise(1, MIB))
    with pytest.raises(QuotaExceeded):
        loft.save("t", noise(0, 4 * MIB))
    loft.save("t", noise(2, MIB))
    with pytest.raises(QuotaExceeded):
        loft.save("t", noise(3, MIB))


def test_saves_side_by_side_cannot_pass_the_quota_together(loft, workspace):
    loft.access.set_quota(9 * MIB, workspace=workspace)

    def save(seed):
        try:
            return loft.save(f"t{seed}", noise(seed, 4 * MIB))
        except QuotaExceeded:
            return None

    with ThreadPoolExecutor(6) as threads:
        saved = list(filter(None, threads.map(save, range(6))))
    assert len(saved) <= 2 and usage(loft, workspace).used_bytes == about(4 * MIB * len(saved))


def test_every_rank_hears_of_the_quota(loft, workspace):
    loft.save("t", [noise(0), noise(1)])
    loft.delete("t@1")
    loft.access.set_quota(100, workspace=workspace)

    def save(rank):
        shard = Shard(noise(rank), (1024 * rank,), (2048,))
        with pytest.raises(QuotaExceeded):
            loft.save("t", shard, rank=rank, world_size=2, save_id="job", timeout_s=20)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(save, range(2)))


def test_a_job_with_retention_runs_for_ever_within_its_quota(loft, workspace):
    loft.access.set_quota(3.5 * MIB, workspace=workspace)
    with loft.trial("sweep", "a") as trial:
        for step in range(8):
            trial.save(noise(step, MIB), step=step, keep_last=2)
    assert [each.step for each in loft.versions("sweep/a")] == [6, 7] and loft.trash() == []
