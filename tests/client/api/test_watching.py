"""Hearing of new versions."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import tensorloft
from tensorloft.proto.v1.watch_pb2 import WatchVersionsRequest
from tensorloft.proto.v1.watch_pb2_grpc import WatchServiceStub


def save(loft, value, name="policy"):
    return loft.save(name, {"w": np.full(3, value)})


def numbers(watch, count):
    return [version.number for version in islice(watch, count)]


def test_a_watch_yields_each_version_after_it_began_though_nobody_was_reading(loft):
    from_nothing = loft.watch("policy")
    first = save(loft, 0)
    from_first = loft.watch("policy")
    save(loft, 0, "other")
    later = [save(loft, value) for value in range(1, 40)]

    assert list(islice(from_nothing, 40)) == [first, *later]
    assert list(islice(from_first, 39)) == later
    assert numbers(loft.watch("policy", after=0), 40) == list(range(1, 41))
    assert numbers(loft.watch("policy", after=later[-3]), 2) == [39, 40]


def test_a_watch_of_an_alias_yields_each_move_also_backwards(loft):
    versions = [save(loft, value) for value in range(3)]
    watch = loft.watch("policy@production")
    for version in versions[1], versions[1], versions[2]:
        loft.alias(version, "production")
    loft.alias(versions[0], "staging")
    loft.unalias("policy@production")
    loft.alias(versions[0], "production")

    assert numbers(watch, 3) == [2, 3, 1]
    assert numbers(loft.watch("policy@production", after=2), 2) == [3, 1]
    assert numbers(loft.watch("policy@production", after=0), 1) == [1]


def test_a_watch_follows_a_renamed_trial(loft):
    with loft.trial("sweep", "a") as trial:
        watch = loft.watch("sweep/a")
        trial.save({"w": np.zeros(2)}, 1)
        assert next(watch).step == 1
        loft.rename_trial("sweep", "a", "b")
        trial.save({"w": np.ones(2)}, 2)
    assert next(watch).ref == "sweep/b@2"


def test_a_watch_misses_nothing_over_restarts(start_server):
    server = start_server()
    with server.connect(retry_s=0) as loft, ThreadPoolExecutor() as threads:
        seen = threads.submit(numbers, loft.watch("policy"), 3)
        for value, stop in enumerate([server.stop, server.kill]):
            with server.connect() as saver:
                save(saver, value)
            stop()
            server.start()
        with server.connect() as saver:
            save(saver, 2)
        assert seen.result(60) == [1, 2, 3]
    assert "Traceback" not in server.log()


def test_a_watch_misses_nothing_that_is_saved_to_a_restored_store(start_server, tmp_path):
    server, copy = start_server(), tmp_path / "copy"
    with server.connect() as loft:
        loft.alias(save(loft, 0), "production")
        server.stop()
        shutil.copytree(server.data, copy)
        server.start()
        for value in 1, 2:
            loft.alias(save(loft, value), "production")
        watches = [loft.watch("policy"), loft.watch("policy@production")]
        watches.append(loft.watch("policy", after=3))
        server.stop()
        shutil.rmtree(server.data)
        copy.rename(server.data)
        with server.start().connect() as saver:  # The watches connect again only when read.
            later = [saver.alias(save(saver, value), "production").ref for value in range(3, 8)]
        assert [next(each).ref for each in watches] == [later[0]] * 3 == ["policy@2"] * 3
        assert [numbers(each, 2) for each in watches] == [[3, 4]] * 3


def test_a_watcher_hears_when_the_newest_version_is_deleted_and_restored(loft):
    save(loft, 0)
    newest = save(loft, 1)
    stub = loft._session.connection.stub(WatchServiceStub)
    news = stub.WatchVersions(WatchVersionsRequest(ref="policy"), timeout=20)
    assert next(news).current.number == 2
    for change, number in (loft.delete, 1), (loft.undelete, 2):
        time.sleep(0.3)  # Until the stream is parked, and only its marks can wake it.
        change(newest.ref)
        assert next(news).current.number == number


def test_closing_a_watch_or_its_client_ends_it_in_another_thread(server, workspace, loft):
    other = server.connect(workspace=workspace)
    with ThreadPoolExecutor() as threads:
        with loft.watch("policy") as own, other:
            watches = own, other.watch("policy")
            save(loft, 0)
            assert [next(each).number for each in watches] == [1, 1]
            rests = [threads.submit(list, each) for each in watches]
            loft.trees()
        assert [each.result(60) for each in rests] == [[], []]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_watch_goes_on_after_its_process_has_forked(loft):
    watch, seen = loft.watch("policy"), []
    reader = threading.Thread(target=lambda: seen.extend(numbers(watch, 3)), daemon=True)
    reader.start()
    for value in range(3):
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
        save(loft, value)
    reader.join(60)
    assert seen == [1, 2, 3]


def test_what_never_changes_cannot_be_watched(loft):
    for ref in "policy@1", save(loft, 0):
        with pytest.raises(tensorloft.InvalidInput, match="never changes"):
            loft.watch(ref)
    with pytest.raises(tensorloft.InvalidInput, match="after"):
        loft.watch("policy", after="3")
