"""Boards among servers that share only a database and a blob store."""

import signal

from tests.server.boards.visits import (
    LOSS,
    QUEUED,
    RUNNING,
    STARTING,
    TERMINATED,
    curve,
    is_alive,
    log_experiment,
    request,
    worker_of,
    workers_of,
)
from tests.support.server import wait_for


def test_any_replica_serves_any_board_and_takes_over_a_lost_replicas(
    start_server, postgres_url, tmp_path
):
    store = "--database", postgres_url, "--blobs", tmp_path / "blobs", "--board-lease-s", 3
    first = start_server(*store)
    with first.connect() as loft:
        shown = [log_experiment(loft).id]
        own, shared = (loft.boards.launch(shown, pool=pool) for pool in ("process", "shared"))
        link = loft.boards.share(own.id).url
    second = start_server(*store)

    with first.connect() as through_first, second.connect() as loft:
        assert curve(second, own) == LOSS
        assert workers_of(second) == []
        assert curve(second, shared) == LOSS
        changes = loft.boards.watch(own.id)

        # A replica that was only paused finds its board taken, and removes the worker it had.
        old_worker = worker_of(own)
        first.process.send_signal(signal.SIGSTOP)
        try:
            assert [next(changes).state for _ in range(4)] == [RUNNING, QUEUED, STARTING, RUNNING]
        finally:
            first.process.send_signal(signal.SIGCONT)
        wait_for(lambda: not is_alive(old_worker), what="the old worker's end")
        assert worker_of(through_first.boards.get(own.id)) in workers_of(second)
        assert curve(first, own) == LOSS

        second.kill()

        assert [curve(first, board) for board in (own, shared)] == [LOSS, LOSS]
        assert request(f"{link}data/runs").json() == ["a", "b"]
        worker = worker_of(through_first.boards.get(own.id))
        assert worker in workers_of(first)

    with second.start().connect() as loft:
        assert loft.boards.kill(own.id).state == TERMINATED
        assert not is_alive(worker)
    assert "Traceback" not in first.log() + second.log()
