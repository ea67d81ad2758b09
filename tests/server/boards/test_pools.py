"""Workers: starting, queueing, crashing, and ending with the server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

import tensorloft
from tensorloft.proto.determined.container.v1 import container_pb2
from tests.server.boards.visits import (
    LOSS,
    QUEUED,
    RUNNING,
    STARTING,
    TERMINATED,
    TERMINATING,
    curve,
    is_alive,
    listening_on,
    log_experiment,
    request,
    visit,
    wait_for_state,
    worker_of,
    workers_of,
)
from tests.support.server import wait_for
from tests.support.services import free_port


def test_a_process_board_has_a_worker_and_arguments_of_its_own(server, loft):
    values = [float(step) for step in range(1500)]
    experiment = log_experiment(loft, trials=["a"], values=values)
    changes = loft.boards.watch()
    arguments = ["--samples_per_plugin", "scalars=0, images=5", "--window_title=--logdir x"]

    board = loft.boards.launch([experiment.id], pool=" Process", tensorboard_args=arguments)

    worker = worker_of(board)
    assert worker in workers_of(server) and listening_on(worker)
    assert board.container.state == container_pb2.STATE_RUNNING
    assert loft.boards._details(board.id).config.idle_timeout_s == 300
    assert curve(server, board) == values
    assert visit(server, board, "data/environment").json()["window_title"] == "--logdir x"

    killed = loft.boards.kill(board.id)

    assert (killed.state, killed.exit_status) == (TERMINATED, "killed by admin")
    assert not is_alive(worker)
    states = [next(changes).state for _ in range(5)]
    assert states == [QUEUED, STARTING, RUNNING, TERMINATING, TERMINATED]
    assert [line.source for line in loft.boards.logs(board.id) if "port" in line.text] == ["worker"]
    assert len(curve(server, loft.boards.launch([experiment.id]))) <= 1000


def test_a_crash_and_an_idle_stop_are_told_apart(server, loft, experiment):
    crashing = loft.boards.launch([experiment.id], pool="process", idle_timeout_s=0, wait=False)
    idle = loft.boards.launch([experiment.id], pool="process", idle_timeout_s=0.1, wait=False)

    worker_of(loft.boards.wait(crashing.id)).send_signal(signal.SIGTERM)

    crashing, idle = (wait_for_state(loft, each, TERMINATED) for each in (crashing, idle))
    assert crashing.exit_status.startswith("crashed: the worker got signal 15")
    assert idle.exit_status == "idle: no request for 0.1 s"
    assert "signal 15" in visit(server, crashing).text
    assert idle.container.parent.split()[1] not in [str(each.pid) for each in workers_of(server)]


def test_a_crashed_shared_worker_is_replaced_without_its_boards_ending(server, loft, board):
    (worker,) = workers_of(server)

    worker.kill()

    assert curve(server, board) == LOSS
    assert loft.boards.get(board.id) == board
    assert len(workers_of(server)) == 1 and worker not in workers_of(server)


def test_a_full_pool_queues_by_priority_and_a_users_limit_refuses(start_server):
    limits = "--dedicated-boards-per-user", 4, "--shared-boards-per-user", 3
    server = start_server("--process-pool-size", 1, *limits)
    with server.connect() as loft, ThreadPoolExecutor(8) as threads:
        shown = [log_experiment(loft).id]
        first = loft.boards.launch(shown, pool="process", wait=False)
        wait_for(lambda: loft.boards.get(first.id).state != QUEUED)
        usual, urgent, promoted = queued = [
            loft.boards.launch(shown, pool="process", priority=priority, wait=False)
            for priority in (None, 10, 99)
        ]
        loft.boards.set_priority(promoted.id, 1)

        assert ["container" in str(board) for board in queued] == [False] * 3
        page = visit(server, usual, headers={"Accept": "text/html"})
        assert page.status == 503 and "queued" in page.text
        with pytest.raises(tensorloft.QuotaExceeded, match="limit of 4"):
            loft.boards.launch(shown, pool="process")
        for leaving, waiting in (first, [usual, urgent]), (promoted, [usual]), (urgent, []):
            loft.boards.kill(leaving.id)
            wait_for(lambda waiting=waiting: len(loft.boards.list(states=QUEUED)) == len(waiting))
            assert [each.id for each in loft.boards.list(states=QUEUED)] == [
                each.id for each in waiting
            ]

        racing = [threads.submit(loft.boards.launch, shown, wait=False) for _ in range(8)]
        refusals = [type(each.exception()) for each in racing if each.exception()]
        assert refusals == [tensorloft.QuotaExceeded] * 5


def test_boards_outlast_their_server_and_workers_do_not(start_server):
    dead_proxy = f"http://127.0.0.1:{free_port()}"
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY"), dead_proxy)
    environment = {**proxies, "no_proxy": "", "NO_PROXY": "", "TENSORLOFT_LAZY_SHARED_WORKER": "0"}
    server = start_server("--board-lease-s", 3600, env=environment)
    wait_for(lambda: workers_of(server), what="a warm worker, before any launch")
    with server.connect(retry_s=60) as loft:
        shown = [log_experiment(loft).id]
        boards = [loft.boards.launch(shown, pool=pool) for pool in ("process", "shared")]
        link = loft.boards.share(boards[1].id).url
        changes = loft.boards.watch(boards[1].id)

        for how in signal.SIGKILL, signal.SIGTERM:
            workers = workers_of(server)
            assert len(workers) == 2
            server.stop(how)
            wait_for(lambda workers=workers: not any(map(is_alive, workers)), what="their end")
            server.start()
            assert [curve(server, board) for board in boards] == [LOSS, LOSS]

        assert request(link).status == 200
        assert [board.id for board in loft.boards.list()] == [board.id for board in boards]
        loft.boards.kill(boards[1].id)
        assert [board.state for board in changes] == [RUNNING, TERMINATED]
    assert "Traceback" not in server.log()


def test_a_worker_that_cannot_start_ends_the_launch_with_its_last_words(start_server, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "werkzeug.py").write_text("raise ImportError('a broken install')")
    server = start_server(env={"PYTHONPATH": str(tmp_path / "broken")})
    with server.connect() as loft:
        shown = [log_experiment(loft).id]
        assert workers_of(server) == []
        for pool in "process", "shared":
            with pytest.raises(tensorloft.Conflict, match=r"crashed: .* code 1: .*broken install"):
                loft.boards.launch(shown, pool=pool)


def test_with_tls_no_hop_is_in_the_clear(start_server, tmp_path):
    authority, pair = trustme.CA(), tmp_path / "pair.pem"
    authority.issue_cert("*.example.test").private_key_and_cert_chain_pem.write_to_path(pair)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = start_server("--tls-cert", pair, "--tls-key", pair, "--tls-ca", tmp_path / "ca.pem")
    with server.connect() as loft:
        shown = [log_experiment(loft).id]
        pools = "process", "shared"
        boards = [loft.boards.launch(shown, pool=pool, wait=False) for pool in pools]

        assert [curve(server, board) for board in boards] == [LOSS, LOSS]
    key = pair.read_text().splitlines()[1]
    assert len(workers_of(server)) == 2
    for worker in workers_of(server):
        assert key not in str(worker.environ())
        with pytest.raises(ConnectionError):
            request(f"http://{listening_on(worker)}/data/runs")
