"""A kill, and a failed operation, at every step of each kind of write."""

import errno
import os
import re
from functools import partial

import pytest

import tensorloft
from tensorloft._transport.lanes.choice import LANES
from tests.support import events
from tests.support.nudging import nudged
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_bytes, blob_files, noise, same

FAULTS = {
    "kill": tensorloft.Unavailable,
    "EIO": tensorloft.Unavailable,
    "ENOSPC": tensorloft.StorageFull,
}
# The faults take turns, so that each step meets one of them. In `make soak`, each meets all.
each_fault = pytest.mark.parametrize(
    ("fault", "chosen"),
    [
        *(
            pytest.param(fault, range(first, 100, len(FAULTS)), id=fault)
            for first, fault in enumerate(FAULTS, 1)
        ),
        *(
            pytest.param(fault, range(1, 100), id=f"{fault} everywhere", marks=pytest.mark.soak)
            for fault in FAULTS
        ),
    ],
)


def at_each_step(server, fault, chosen, work, prepare=lambda loft, number: None, **options):
    """Do `work` with the fault at each `chosen` step, until it takes fewer steps than that.

    Yields a new client, the number of the try, and whether the work was acknowledged.
    """
    for number, step in enumerate(chosen, 1):
        with server.connect(retry_s=0, **options) as loft:
            prepare(loft, number)
            server.arm(step, fault)
            try:
                work(loft, number)
                acknowledged = True
            except FAULTS[fault]:
                acknowledged = False
            steps = server.disarm()
        with server.connect() as loft:
            yield loft, number, acknowledged
            assert loft.fsck(deep=True) == []
        if len(steps) < step:
            assert acknowledged and len(steps) >= 4
            return
    pytest.fail("the work takes ever more steps")


def leaves_no_garbage(server):
    with server.connect() as loft:
        for version in loft.trees():
            loft.delete(version.name, all_versions=True)
        return wait_for(lambda: loft.gc() and not blob_files(server.data), 20, "an empty store")


@each_fault
@pytest.mark.parametrize(
    "way", ["grpc", "local", "http", "delta", pytest.param("parts", marks=pytest.mark.soak)]
)
def test_a_save_is_whole_or_absent_and_can_be_made_again(faulty, fault, chosen, way):
    large_bytes = 9 * MIB if way == "parts" else MIB // 4

    def tree(number):
        large = nudged(noise([2, number], large_bytes))
        return {"shared": noise(0), "small": noise([1, number]), "large": large}

    def prepare(loft, number):
        if way == "delta":
            base = tree(number) | {"large": noise([2, number], large_bytes)}
            loft.save("t", base, step=0, delta=True)

    def save(loft, number):
        return loft.save("t", tree(number), step=number, delta=way == "delta")

    def work(loft, number):
        assert (save(loft, number).sent_bytes < large_bytes) == (way == "delta")

    lane = way if way in LANES else "grpc"
    for loft, number, acknowledged in at_each_step(faulty, fault, chosen, work, prepare, lane=lane):
        before = loft.versions("t") if loft.trees() else []
        made = [each for each in before if each.step == number]
        assert len(made) == 1 if acknowledged else len(made) <= 1
        save(loft, number)
        saved = [each for each in loft.versions("t") if each.step]
        for version in saved:
            assert same(loft.load(version), tree(version.step))
        assert {each.step for each in saved} == set(range(1, number + 1))
    assert leaves_no_garbage(faulty)


@pytest.mark.parametrize("operation", ["write", "fsync"])
def test_a_client_that_cannot_write_the_folder_sends_its_save_instead(
    faulty, operation, monkeypatch, caplog
):
    real = getattr(os, operation)

    def failing(descriptor, *arguments):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(faulty.data / "blobs")):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, operation, failing)
    with faulty.connect(lane="local") as loft:
        assert same(loft.load(loft.save("t", noise(0))), noise(0))
        assert loft.fsck(deep=True) == []
    assert "Input/output error" in caplog.text
    assert leaves_no_garbage(faulty)


@each_fault
def test_an_ingest_keeps_a_beginning_and_the_next_stores_the_rest_once(
    faulty, fault, chosen, tmp_path
):
    points = [(step, step / 4) for step in range(3000)]
    for run in "a", "b":
        events.append(tmp_path / "logs" / run, events.curve(points))

    def sync(loft, number):
        loft.sync(tmp_path / "logs", f"e{number}")

    for loft, number, acknowledged in at_each_step(faulty, fault, chosen, sync):
        if not acknowledged:
            sync(loft, number)
        for run in "a", "b":
            curve = loft.scalars(f"e{number}", run, "loss", raw=True)
            assert list(zip(curve.steps, curve.values, strict=True)) == points


@each_fault
def test_a_collection_loses_nothing_and_the_next_finishes_it(faulty, fault, chosen):
    def litter(loft, number):
        """Leave one pack that is dead and one that is mostly dead."""
        loft.save("dead", noise([1, number]))
        loft.save("dead", [noise([2, number], MIB // 4), noise([3, number])])
        loft.save("kept", noise([3, number]), step=number)
        loft.delete("dead", all_versions=True)

    def is_collected(loft, live_bytes):
        loft.gc()
        return blob_bytes(faulty.data) == loft.usage()[0].stored_bytes == live_bytes

    for loft, number, _ in at_each_step(faulty, fault, chosen, lambda loft, _: loft.gc(), litter):
        for version in loft.versions("kept"):
            assert same(loft.load(version), noise([3, version.step]))
        assert len(loft.versions("kept")) == number
        wait_for(partial(is_collected, loft, 4096 * number), 20, "a collection")
    assert leaves_no_garbage(faulty)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.soak)])
def test_a_first_start_that_is_killed_while_it_migrates_is_finished_by_the_next(new_faulty, stride):
    counted = new_faulty()
    counted.arm()
    steps = counted.start().disarm()
    counted.stop()
    assert steps.count("create table") > 15
    commits = {number for number, name in enumerate(steps, 1) if name == "committed"}
    for number in sorted({*range(1, len(steps) + 1, stride), *commits}):
        server = new_faulty()
        server.arm(number, "kill")
        server.start()
        assert server.log_path.with_name(f"{server.data.name}-trace.reborn").exists()
        with server.connect() as loft:
            assert same(loft.load(loft.save("t", noise(0))), noise(0))
            assert [user.name for user in loft.access.users()] == ["admin"]
            assert loft.fsck(deep=True) == []
        server.stop()


def test_bytes_and_their_folders_are_synced_before_any_row_points_at_them(new_faulty):
    """A kill leaves the page cache whole, so only the order shows what a power cut would do."""
    faulty = new_faulty().start()
    with faulty.connect(lane="grpc") as loft:
        faulty.arm()
        loft.save("t", [noise(0, MIB), noise(1)])
        saving = ", ".join(faulty.disarm())
        loft.save("kept", noise(1))
        loft.delete("t@1")
        faulty.arm()
        assert loft.gc().rewritten_pack_count == 1
        collecting = ", ".join(faulty.disarm())
    commit = "commit, committed"
    pack = (
        f"{commit}, (mkdir, fsync folder, )*open, (write, )+fsync, replace, fsync folder, {commit}"
    )
    # A lease, the pack between its own row and those of its contents, and then the version.
    assert re.fullmatch(f"{commit}, {pack}, {commit}", saving), saving
    assert saving.count("mkdir") == 2
    # The old pack goes only when the rows have moved to a durable new one.
    removal = f"unlink, unlink(, {commit})+"
    assert re.fullmatch(f"({commit}, )+{pack}, {commit}, {removal}", collecting), collecting


@pytest.mark.parametrize("way", ["local", "http", "delta"])
def test_every_other_way_to_save_syncs_in_that_order_too(new_faulty, way):
    faulty = new_faulty().start()
    with faulty.connect(lane=way if way in LANES else "grpc") as loft:
        loft.save("t", noise(0, MIB), delta=True)
        faulty.arm()
        loft.save("t", nudged(noise(0, MIB)), delta=way == "delta")
        saving = ", ".join(faulty.disarm())
    commit, written = "commit, committed", "" if way == "local" else "(write, )+"
    pack = f"(mkdir, fsync folder, )*open, {written}fsync, replace, fsync folder"
    assert re.fullmatch(f"{commit}, {commit}, {pack}, {commit}, {commit}", saving), saving
