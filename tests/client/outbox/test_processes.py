"""Signals, the end of the program, forks and pickles."""

import copy
import pickle
import random
import signal
import time
from contextlib import suppress

import pytest

from tensorloft._transport.spool.points import decode_records
from tensorloft._transport.spool.saves import read_save
from tensorloft.proto.v1.runs_pb2 import LogRequest
from tests.client.outbox.jobs import (
    away,
    hear,
    job,
    logged,
    run,
    saved,
    spooled,
    spooled_saves,
    without_links,
)
from tests.support import needs
from tests.support.server import wait_for


@pytest.mark.parametrize("opening", ["with trial:", "if True:"])
def test_sigterm_ends_a_job_in_order(own, name, opening):
    script = f"""
        trial = tensorloft.connect().trial(NAME, "a")
        {opening}
            trial.log({{"loss": 1}}, 1)
            trial.save_async(np.ones(8_000_000), 1)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(100)
    """
    assert run(own, name, script, status=128 + signal.SIGTERM) == ("", "")
    with own.connect() as loft:
        assert logged(loft, name) == saved(loft, name) == [1]
        assert loft.get_trial(name, "a").state == "failed"


def test_sigterm_is_left_to_the_programs_own_handler_to_children_and_outside_a_trial(own, name):
    script = """
        loft = tensorloft.connect()
        with loft.trial(NAME, "a"):
            if not (child := os.fork()):
                os.kill(os.getpid(), signal.SIGTERM); os._exit(0)
            say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            try:
                signal.raise_signal(signal.SIGTERM)
            except KeyboardInterrupt:
                say("as Ctrl-C")
        say(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: say("mine"))
        with loft.trial(NAME, "a"):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    """
    assert run(own, name, script)[0].splitlines() == ["-15", "as Ctrl-C", "True", "mine", "mine"]


def test_a_signal_handler_may_flush_and_save_at_any_point_of_a_log(own, name):
    script = """
        with tensorloft.connect() as loft, loft.trial(NAME, "a") as trial:
            count = 0
            def handle(*_):
                global count
                count += 1
                trial.flush() if count % 10 else trial.save(count, count)
                signal.setitimer(signal.ITIMER_REAL, 0.0005 * (count < 60))
            signal.signal(signal.SIGALRM, handle)
            handle()
            step = 0
            while count < 60:
                trial.log({"loss": 1.0, "lr": 2.0}, step)
                step += 1
                if step % 500 == 0:
                    trial.flush()
            say(step)
    """
    steps = list(range(int(run(own, name, script)[0])))
    with own.connect() as loft:
        assert logged(loft, name) == logged(loft, name, tag="lr") == steps
        assert saved(loft, name) == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize("refuses_threads", [False, True])
def test_pending_saves_finish_at_exit_even_where_python_then_starts_no_thread(
    own, name, refuses_threads
):
    script = f"""
        import atexit, threading
        trial = tensorloft.connect().trial(NAME, "a")
        def refuse(self): raise RuntimeError("can't create new thread at interpreter shutdown")
        if {refuses_threads}:  # As Python 3.12.0 to 3.12.2 do.
            atexit.register(setattr, threading.Thread, "start", refuse)
        for step in 1, 2:
            trial.save_async([np.full(2_000_000, step + k / 8) for k in range(3)], step)
    """
    assert run(own, name, script) == ("", "")
    with own.connect() as loft:
        assert (saved(loft, name), loft.get_trial(name, "a").state) == ([1, 2], "finished")


FORKS = """
    import threading
    loft = tensorloft.connect(lane=os.environ["LANE"])
    trial, stop, rounds = loft.trial(NAME, "a"), threading.Event(), []
    def work():
        state = np.zeros(int(os.environ["VALUES"]))
        while not stop.is_set() or not rounds:
            state += 1
            trial.log({"loss": 1}, len(rounds))
            version = trial.save_async(state, len(rounds), keep_last=1).result()
            assert loft.load(version)[-1] == state[-1]
            rounds.append(1)
    loft.save("small", np.arange(3))
    (worker := threading.Thread(target=work)).start()
    statuses = []
    for number in range(int(os.environ["FORKS"])):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if number % 5 or loft.load("small")[2] == 2 else 1)
        statuses.append(os.waitpid(child, 0)[1])
        time.sleep(0.003 * (number % 7))
    stop.set(); worker.join(); loft.close()
    say({n: os.waitstatus_to_exitcode(each) for n, each in enumerate(statuses) if each})
"""


@pytest.mark.parametrize("lane", ["local", "http", "grpc"])
@pytest.mark.parametrize(
    ("forks", "values"), [(40, 1 << 20), pytest.param(2000, 1 << 23, marks=pytest.mark.soak)]
)
def test_a_fork_at_any_moment_is_safe_and_the_child_can_connect(own, name, lane, forks, values):
    with job(own, name, FORKS, LANE=lane, FORKS=str(forks), VALUES=str(values)) as process:
        said, warned = process.communicate()
    assert (said, without_links(warned)) == ("{}\n", "")


@pytest.mark.parametrize("lane", ["local", "http", "grpc"])
def test_no_background_thread_imports_where_a_fork_could_interrupt_it(own, name, lane):
    script = """
        import threading
        from tensorloft._transport import forks
        loft, exposed = tensorloft.connect(lane=os.environ["LANE"]), []
        def watch(event, details):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                if all(each.thread != threading.get_ident() for each in forks._calls.copy()):
                    exposed.append(details[0])
        sys.addaudithook(watch)
        def work():
            with loft.trial(NAME, "a") as trial:
                trial.log({"loss": 1}, 1)
                loft.load(trial.save_async(state, 1).result())
                for state[0] in 1, 2:
                    loft.save(NAME, state, delta=True)
                while "psutil" not in sys.modules:
                    time.sleep(0.1)
        state = np.zeros(1 << 21)
        (worker := threading.Thread(target=work)).start(); worker.join()
        say(exposed)
    """
    assert run(own, name, script, LANE=lane) == ("[]\n", "")


def test_a_child_inherits_no_connection_that_its_parent_goes_on_using(own, name):
    script = """
        import grpc, psutil
        def ports():
            server = int(os.environ["TENSORLOFT_ADDRESS"].rpartition(":")[2])
            links = psutil.Process().net_connections()
            return {each.laddr.port for each in links if each.raddr and each.raddr.port == server}
        loft = tensorloft.connect(lane="grpc")
        loft.load(loft.save(NAME, np.arange(9)))
        before = ports()
        say(os.waitpid(os.fork() or os._exit(int(loft.load(NAME)[2] != 2)), 0)[1])
        while ports() & before:
            time.sleep(0.01)
        say(bool(before), loft.load(NAME)[2])
    """
    assert run(own, name, script) == ("0\nTrue 2\n", "")


def test_a_fork_interrupts_a_call_that_hangs_and_the_call_goes_on(own, name):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        loft = tensorloft.connect(retry_s=60)
        loft.save(NAME, 1); say("saved"); input()
        saving = ThreadPoolExecutor().submit(loft.save, NAME, np.ones(1 << 20))
        time.sleep(0.2)
        say(os.waitpid(os.fork() or os._exit(0), 0)[1]); say(saving.result().number)
    """
    with job(own, name, script) as process:
        hear(process, "saved")
        own.process.send_signal(signal.SIGSTOP)
        try:
            print(file=process.stdin, flush=True)
            hear(process, "0")
        finally:
            own.process.send_signal(signal.SIGCONT)
        hear(process, "2")


@pytest.mark.parametrize("epochs", [4, pytest.param(60, marks=pytest.mark.soak)])
def test_dataloader_workers_live_beside_continuous_saves(own, name, epochs):
    needs.module("torch")
    script = f"""
        import torch
        state = torch.zeros(16 << 20)
        loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=4)
        with tensorloft.connect() as loft, loft.trial(NAME, "a") as trial:
            for epoch in range({epochs}):
                trial.save_async(state.add_(1), epoch, keep_last=1)
                assert sum(batch.sum() for batch in loader) == 28
    """
    run(own, name, script)
    with own.connect() as loft:
        assert saved(loft, name) == [epochs - 1]


def test_a_forked_worker_leaves_an_outages_points_to_its_parent(own, name, spool):
    script = """
        import multiprocessing
        with tensorloft.connect() as loft, loft.trial(NAME, "a", patience_s=200) as trial:
            trial.flush()
            say("opened"); input()
            worker = multiprocessing.get_context("fork").Process(
                target=trial.log, args=({"loss": 2}, 2)
            )
            worker.start(); worker.join(100)
            say(worker.exitcode); input()
    """
    with job(own, name, script) as process:
        hear(process, "opened")
        with away(own):
            print(file=process.stdin, flush=True)
            hear(process, "0")
        process.communicate("\n")
    assert process.returncode == 0 and not list(spool.glob("*.journal"))
    with own.connect() as loft:
        assert logged(loft, name) == [2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_writes_to_its_parents_attempt(own, name, method):
    script = f"""
        import multiprocessing
        with tensorloft.connect() as loft, loft.trial(NAME, "a") as trial:
            trial.log({{"loss": 1}}, 1)
            worker = multiprocessing.get_context("{method}").Process(
                target=trial.log, args=({{"loss": 2}}, 2)
            )
            worker.start(); worker.join()
            say(worker.exitcode, trial.state)
    """
    assert run(own, name, script)[0] == "0 running\n"
    with own.connect() as loft:
        assert sorted(logged(loft, name)) == [1, 2]
        assert [each.state for each in loft.get_trial(name, "a").attempts()] == ["finished"]


def test_a_pickle_has_the_token_only_if_asked(server, workspace, loft, name):
    trial = loft.trial("sweep", "a")
    assert server.token.encode() not in pickle.dumps((loft, trial))
    assert copy.deepcopy(trial).versions() == []
    script = "import pickle; say(pickle.loads(bytes.fromhex(NAME)).experiments()[0].name)"
    assert "pickle_token=True" in run(None, pickle.dumps(loft).hex(), script, status=1)[1]
    with server.connect(workspace=workspace, pickle_token=True) as asked:
        assert run(None, pickle.dumps(asked).hex(), script)[0] == "sweep\n"


LAUNCH = """
    trial = tensorloft.connect(retry_s=0.1).trial(NAME, "a")
    first = int(os.environ["FIRST"])
    for step in range(first, first + 100_000):
        trial.log({"loss": step}, step)
        if step % 25 == 0:
            trial.save_async(np.full(50_000, step), step)
        time.sleep(0.01)
"""


def await_spooled(spool, step):
    def steps():
        for segment in spooled(spool, "points-*"):
            with suppress(FileNotFoundError):
                for batch in decode_records(segment.read_bytes(), LogRequest):
                    yield from (each for rows in batch.rows for each in rows.steps)

    wait_for(lambda: step in steps())


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.soak)])
def test_a_job_killed_at_random_through_an_outage_keeps_what_was_promised(own, name, spool, kills):
    chance, points, saves = random.Random(0), set(), set()
    with own.connect() as loft:
        loft.trial(name, "a").close()
    for number in range(kills):
        first, count = number * 100_000, chance.randrange(1, 100)
        with job(own, name, LAUNCH, FIRST=str(first)) as process:
            await_spooled(spool, first + count)
            if number % 20 == 0:
                own.kill()
                wait_for(lambda: spooled_saves(spool))
            time.sleep(chance.uniform(0, 0.5))
            assert process.poll() is None, process.stderr.read()
        points |= set(range(first, first + count + 1))
        saves |= {read_save(path).header.version.step for path in spooled_saves(spool)}
        if number % 20 == 15:
            own.start()  # The launches that follow are killed while they send the backlog.
    if own.process.poll() is not None:
        own.start()
    own.cli("upload")
    with own.connect() as loft:
        stored, versions = logged(loft, name), loft.get_trial(name, "a").versions()
        assert points and points <= set(stored) and len(stored) == len(set(stored))
        steps = [version.step for version in versions]
        assert saves and saves <= set(steps) and len(steps) == len(set(steps))
        assert all((loft.load(version) == version.step).all() for version in versions)
    assert not list(spool.glob("*.journal"))


def test_sigterm_while_the_program_ends_loses_no_save(own, name):
    script = """
        import atexit
        def main():
            trial = tensorloft.connect().trial(NAME, "a")
            trial.flush(); say("open"); input()
            trial.save_async(np.ones(1000), 1)
        main()
        atexit.register(say, "ending")
    """
    with job(own, name, script) as process:
        hear(process, "open")
        own.process.send_signal(signal.SIGSTOP)
        try:
            print(file=process.stdin, flush=True)
            hear(process, "ending")
            time.sleep(0.5)
            process.terminate()
            time.sleep(0.2)
        finally:
            own.process.send_signal(signal.SIGCONT)
        assert process.wait(60) == -signal.SIGTERM
    with own.connect() as loft:
        loft.upload()
        assert saved(loft, name) == [1]


def test_a_handler_that_was_set_in_c_is_left_alone(own, name):
    script = """
        import faulthandler
        faulthandler.register(signal.SIGTERM, all_threads=False)  # Reading others can crash.
        with tensorloft.connect().trial(NAME, "a"):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    """
    assert run(own, name, script)[1].count("most recent call first") >= 2
