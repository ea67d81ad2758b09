"""Byte strings that the server keeps itself, such as images and large leaves."""

import random
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft._core.settings import Settings
from tensorloft_server.access.tables import workspaces
from tensorloft_server.contents import pieces
from tensorloft_server.contents.pieces import Unreadable
from tensorloft_server.contents.trust import unverified_blobs
from tensorloft_server.domains import Domains
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store

A, B, C = (random.Random(size).randbytes(size) for size in (100, 3_000_000, 70_000))


class Store:
    def __init__(self, runtime):
        self.catalog, self.blobs = runtime.catalog, runtime.blobs
        domains = Domains(runtime)
        domains.access.bootstrap(None)
        self.contents = domains.contents
        self.values = self.contents.values
        with self.catalog.read() as connection:
            self.workspace_id = connection.scalar(sa.select(workspaces.c.id))

    def lease(self):
        return self.contents.leases.held(self.workspace_id)

    def put(self, *values):
        with self.lease() as lease:
            return self.values.store(lease, values)

    def content(self, content_id):
        with self.catalog.read() as connection:
            return pieces.by_id(connection, [content_id])[content_id]

    def collect(self):
        return self.contents.collector.collect(requested=True)


@pytest.fixture
def store(tmp_path):
    settings = Settings(data=tmp_path)
    opened = open_store(open_catalog(tmp_path, None), open_blobs(tmp_path, None))
    with closing(opened.catalog):
        yield Store(Runtime(settings, opened, Endpoints(settings, 0, 0)))


def test_values_share_a_pack_are_stored_once_and_are_read_in_one_request(store, monkeypatch):
    ids = store.put(A, B, A, C)
    assert store.put(C, A) == [ids[3], ids[0]]
    assert len(list(store.blobs.list("packs"))) == 1
    requests, read = [], store.blobs.read
    monkeypatch.setattr(store.blobs, "read", lambda *a: requests.append(a) or read(*a))

    assert store.values.read(ids[::-1]) == [C, A, B, A]
    assert len(requests) == 1


def test_a_lease_keeps_what_was_there_already_from_the_collector(store):
    store.put(A)
    with store.lease() as lease:
        ids = store.values.store(lease, [A, C])
        store.collect()
        assert store.values.read(ids) == [A, C]

    store.collect()

    with pytest.raises(NotFound):
        store.values.read(ids)


@pytest.mark.parametrize(
    "sweep",
    [lambda collector: collector.collect(), lambda collector: collector.reclaim((), thorough=True)],
    ids=["collection", "after a compaction"],
)
def test_what_becomes_garbage_during_a_sweep_is_left_for_the_next(store, sweep):
    """It may be of a checkpoint that retention has deleted, and that has yet to be measured."""
    before = store.put(A)
    with ExitStack() as saving:
        during = store.values.store(saving.enter_context(store.lease()), [C])
        store.contents.collector.before_deleting = saving.close
        sweep(store.contents.collector)
        assert store.values.read(during) == [C]
        with pytest.raises(NotFound):
            store.values.read(before)

        sweep(store.contents.collector)
        with pytest.raises(NotFound):
            store.values.read(during)


def test_a_read_follows_a_content_that_has_moved(store):
    [content_id] = store.put(B)
    old = store.content(content_id)
    with store.lease() as lease:
        with store.contents.packs.writing(lease, len(B), replacing=old.blob_id) as pack:
            pack.add([B])
        assert store.collect().removed_blob_count == 1

        assert b"".join(store.values.stream(old)) == B


@pytest.mark.parametrize("left", [bytes(4_000_000), b"short", None], ids=["zeros", "short", "gone"])
def test_damage_is_marked_and_storing_the_value_again_repairs_it(store, left):
    ids = store.put(A, B)
    path = store.blobs.local_path(store.content(ids[0]).blob_key)
    path.unlink()
    if left:
        path.write_bytes(left)

    with pytest.raises(Unreadable) as raised:
        store.values.read(ids[1:])

    assert raised.value.content.id == ids[1]
    assert store.put(B) == ids[1:]
    assert store.values.read(ids[1:]) == [B]


def test_nothing_rests_on_a_copy_that_only_a_user_has_vouched_for(store):
    [content_id] = store.put(C)
    vouched = store.content(content_id)
    with store.catalog.write() as connection:
        connection.execute(unverified_blobs.insert(), {"blob_id": vouched.blob_id, "username": "x"})

    assert store.put(C) == [content_id]
    assert store.content(content_id).blob_id != vouched.blob_id
