"""A kill, and a failed operation, at every step of each kind of write."""

import errno
import os
import re
from functools import partial

import numpy as np
import pytest

from tensorloft._transport.lanes.choice import LANES
from tensorloft._transport.outbox.scalar_rows import pack_rows
from tensorloft.proto.v1.runs_pb2 import ATTEMPT_STATE_RUNNING, LogRequest, ReportAttemptRequest
from tests.faults.sweeping import PLANS, leaves_no_garbage
from tests.support import events
from tests.support.nudging import nudged
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_files, noise, picture, same


def ways_to_save():
    for way in *LANES, "delta", "text", "parts":
        for plan in PLANS:
            (backends, _), marks = plan.values[0], plan.marks
            if way != "local" or "s3" not in backends:  # Blobs in S3 are not files to write.
                marks = [pytest.mark.soak] if way == "parts" else marks
                yield pytest.param(*plan.values, way, id=f"{way}-{plan.id}", marks=marks)


@pytest.mark.parametrize(("sweep", "way"), list(ways_to_save()), indirect=["sweep"])
def test_a_save_is_whole_or_absent_and_can_be_made_again(sweep, way):
    large_bytes = 9 * MIB if way == "parts" else MIB // 4

    def tree(number):
        large = nudged(noise([2, number], large_bytes))
        if way == "text":  # Too large to stay in the manifest.
            large = large.tobytes().hex()
        return {"shared": noise(0), "small": noise([1, number]), "large": large}

    def prepare(loft, number):
        if way == "delta":
            base = tree(number) | {"large": noise([2, number], large_bytes)}
            loft.save("t", base, step=0, delta=True)

    def save(loft, number):
        return loft.save("t", tree(number), step=number, delta=way == "delta")

    def work(loft, number):
        sent_bytes = save(loft, number).sent_bytes
        assert way == "text" or (sent_bytes < large_bytes) == (way == "delta")

    lane = way if way in LANES else "http" if way == "parts" else "grpc"
    for loft, number, acknowledged in sweep.tries(work, prepare, lane=lane):
        before = loft.versions("t") if loft.trees() else []
        made = [each for each in before if each.step == number]
        assert len(made) == 1 if acknowledged else len(made) <= 1
        save(loft, number)
        saved = [each for each in loft.versions("t") if each.step]
        for version in saved:
            assert same(loft.load(version), tree(version.step))
        assert {each.step for each in saved} == set(range(1, number + 1))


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
        assert loft.fsck(deep=True, trash=True) == []
    assert "Input/output error" in caplog.text
    assert leaves_no_garbage(faulty, lambda: blob_files(faulty.data))


def test_an_ingest_keeps_a_beginning_and_the_next_stores_the_rest_once(sweep, tmp_path):
    points, large = [(step, step / 4) for step in range(3000)], picture(0, 128)
    image = {"height": 128, "width": 128, "encoded_image_string": large}
    events.append(tmp_path / "logs/a", events.curve(points))
    events.append(
        tmp_path / "logs/b", events.curve(points) + events.summary(1, tag="image", image=image)
    )

    def sync(loft, number):
        loft.sync(tmp_path / "logs", f"e{number}")

    for loft, number, acknowledged in sweep.tries(sync):
        if not acknowledged:
            sync(loft, number)
        for run in "a", "b":
            curve = loft.scalars(f"e{number}", run, "loss", raw=True)
            assert list(zip(curve.steps, curve.values, strict=True)) == points
        assert same(images_of(loft, f"e{number}", "b"), [large])
        loft.delete_experiment(f"e{number}")
        loft.gc(empty_trash=True)  # Or the next try would find its image stored already.


def pictures(number):
    """One that is small enough for the catalog, and two for the blobs."""
    return [picture([number, step], side) for step, side in enumerate([2, 128, 128])]


def images_of(loft, experiment, trial):
    has_any = any((each.trial, each.tag) == (trial, "image") for each in loft.series(experiment))
    return [each.encoded for each in loft.images(experiment, trial, "image")] if has_any else []


def test_a_batch_of_images_is_whole_or_absent_and_is_stored_once(sweep):
    batches = {}

    def prepare(loft, number):
        media = [
            {"tag": "image", "step": step, "image": {"width": 1, "height": 1, "encoded": each}}
            for step, each in enumerate(pictures(number))
        ]
        with loft.trial("e", f"t{number}", capture=False) as trial:
            batches[number] = LogRequest(trial_id=trial.id, writer_id="w", sequence=1, media=media)

    def log(loft, number):
        loft._session.runs.Log(batches[number])  # `Trial` would try again before the test looks.

    for loft, number, acknowledged in sweep.tries(log, prepare):
        found = images_of(loft, "e", f"t{number}")
        assert same(found, pictures(number)) or not (found or acknowledged)
        log(loft, number)
        loft.gc(empty_trash=True)
        for each in batches:
            assert same(images_of(loft, "e", f"t{each}"), pictures(each))


def wide_rows(tag_count, steps):
    tags = [f"t{number}" for number in range(tag_count)]
    return list(
        pack_rows(
            (e, 1.0, dict(zip(tags, np.arange(tag_count) + e / 3, strict=True))) for e in steps
        )
    )


def has_wide_curves(loft, trial, tag_count, step_count):
    """Say whether every series counts those steps, and a few read back exactly."""
    [summary] = (each for each in loft.summary("e") if each.name == trial)
    lasts = {f"t{number}": number + (step_count - 1) / 3 for number in range(tag_count)}
    found = {tag: (each.count, each.last) for tag, each in summary.scalars.items()}
    return found == {tag: (step_count, last) for tag, last in lasts.items() if step_count} and all(
        loft.scalars("e", trial, f"t{number}", raw=True).values.tolist()
        == [number + step / 3 for step in range(step_count)]
        for number in ((0, tag_count - 1) if step_count else ())
    )


def test_a_wide_batch_is_whole_or_absent_while_it_is_counted_and_merged(sweep):
    """It makes new series, and has so many points that they go down through every band."""
    batches = {}

    def prepare(loft, number):
        with loft.trial("e", f"t{number}", capture=False) as trial:
            rows = wide_rows(300, range(520))
            batches[number] = LogRequest(trial_id=trial.id, writer_id="w", sequence=1, rows=rows)

    def log(loft, number):
        loft._session.runs.Log(batches[number])

    for loft, number, acknowledged in sweep.tries(log, prepare):
        is_whole = has_wide_curves(loft, f"t{number}", 300, 520)
        assert is_whole or (not acknowledged and has_wide_curves(loft, f"t{number}", 300, 0))
        log(loft, number)
        assert has_wide_curves(loft, f"t{number}", 300, 520)
        loft.delete_trial("e", f"t{number}")


def test_a_wide_fork_is_finished_by_its_next_report(sweep):
    reports = {}

    def prepare(loft, number):
        if number == 1:
            with loft.trial("e", "parent", capture=False) as parent:
                rows = wide_rows(1100, range(20))
                loft._session.runs.Log(
                    LogRequest(trial_id=parent.id, writer_id="w", sequence=1, rows=rows)
                )
                parent.save(1, 17)
        with loft.trial("e", f"fork{number}", capture=False) as fork:
            ids = {"trial_id": fork.id, "attempt_key": "forked", "state": ATTEMPT_STATE_RUNNING}
        reports[number] = ReportAttemptRequest(**ids, resumed={"ref": "e/parent@1"})

    def report(loft, number):
        loft._session.runs.ReportAttempt(reports[number])

    for loft, number, acknowledged in sweep.tries(report, prepare):
        if not acknowledged:
            report(loft, number)
        assert has_wide_curves(loft, f"fork{number}", 1100, 18)
        loft.delete_trial("e", f"fork{number}")


def test_a_collection_loses_nothing_and_the_next_finishes_it(sweep):
    def litter(loft, number):
        """Leave one pack that is dead and one that is mostly dead."""
        loft.save("dead", noise([1, number]))
        loft.save("dead", [noise([2, number], MIB // 4), noise([3, number])])
        loft.save("kept", noise([3, number]), step=number)
        loft.delete("dead", all_versions=True, permanent=True)

    def is_collected(loft, live_bytes):
        loft.gc(empty_trash=True)
        return sum(sweep.blob_sizes()) == loft.usage()[0].stored_bytes == live_bytes

    for loft, number, _ in sweep.tries(lambda loft, _: loft.gc(empty_trash=True), litter):
        for version in loft.versions("kept"):
            assert same(loft.load(version), noise([3, version.step]))
        assert len(loft.versions("kept")) == number
        wait_for(partial(is_collected, loft, 4096 * number), 20, "a collection")


def test_what_a_collection_leaves_in_the_trash_comes_back_whole(sweep):
    def fill_trash(loft, number):
        """The trial that stays shares an image with the one that goes."""
        for name, images in ("gone", pictures(number)), (f"kept{number}", pictures(number)[-1:]):
            with loft.trial("e", name, capture=False) as trial:
                for step, image in enumerate(images):
                    trial.log({"loss": step}, step=step)
                    trial.log_image("image", image, step)
        loft.delete_trial("e", "gone")
        loft.delete(loft.save("t", noise(number)))

    for loft, number, acknowledged in sweep.tries(
        lambda loft, _: loft.gc(empty_trash=True), fill_trash
    ):
        left = loft.trash()
        assert not (left and acknowledged)
        assert loft.fsck(deep=True, trash=True) == []
        for entry in left:
            assert loft.undelete(entry) == 1
            if entry.kind == "version":
                assert same(loft.load(entry.name), noise(number))
                loft.delete(entry.name)
            else:
                assert same(images_of(loft, "e", "gone"), pictures(number))
                assert list(loft.scalars("e", "gone", "loss", raw=True).values) == [0, 1, 2]
                loft.delete_trial("e", "gone")
        loft.gc(empty_trash=True)
        assert loft.trash() == []
        assert same(images_of(loft, "e", f"kept{number}"), pictures(number)[-1:])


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
        assert loft.gc(empty_trash=True).rewritten_pack_count == 1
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
