"""A spool on a cluster's disk, whose locks hold on one node only, or that has none."""

import errno
import fcntl
import signal

import pytest

from tensorloft._transport.spool import lease
from tests.client.outbox.jobs import hear, job, logged, saved
from tests.support.server import wait_for

NODE = """
    import errno, fcntl, socket
    from tensorloft._transport.spool import lease
    def flock(*_):
        if os.environ["LOCKS"] == "none":
            raise OSError(errno.ENOLCK, "No locks available")
    fcntl.flock = flock
    if host := os.environ.get("NODE"):
        socket.gethostname = lambda: host
    lease.LEASE_S = 2
    with tensorloft.connect(offline=True) as loft, loft.trial(NAME, "a") as trial:
        for step in 1, 2:
            trial.log({"loss": 1}, step)
            trial.save(step, step)
            say("saved"); input()
"""


@pytest.fixture(params=["one node", "none"])
def node(request, server, workspace, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if request.param == "none":
        monkeypatch.setattr(fcntl, "flock", refuse)
    settings = {"LOCKS": request.param, "TENSORLOFT_WORKSPACE": workspace}
    return lambda host: job(server, "sweep", NODE, NODE=host, **settings)


@pytest.mark.parametrize("host", ["", "other"])
def test_a_live_journal_is_left_alone_and_an_offline_job_stores_everything(node, loft, host):
    with node(host) as process:
        hear(process, "saved")
        with loft.trial("sweep", "a") as trial:
            assert trial.resume_step() == 1
        assert [(each.sent, each.problem) for each in loft.upload()] == [(False, "")]
        process.communicate("\n\n", 60)
    assert [each.sent for each in loft.upload()] == [True]
    assert logged(loft, "sweep") == saved(loft, "sweep") == [1, 2]


@pytest.mark.parametrize("sender", ["upload", "launch"])
def test_the_journal_of_a_job_that_died_on_another_node_is_sent(node, loft, monkeypatch, sender):
    monkeypatch.setattr(lease, "LEASE_S", 1)
    with node("other") as process:
        hear(process, "saved")
    if sender == "upload":
        assert [each.sent for each in loft.upload()] == [True]
    else:
        assert loft.trial("sweep", "a").resume() == (1, 1)
    wait_for(lambda: saved(loft, "sweep") == [1])


def test_a_job_that_was_suspended_past_its_lease_loses_nothing(node, loft, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 1)
    with node("other") as process:
        hear(process, "saved")
        process.send_signal(signal.SIGSTOP)
        assert [each.sent for each in loft.upload()] == [True]
        process.send_signal(signal.SIGCONT)
        assert "has taken over" in process.communicate("\n\n", 60)[1]
    assert [each.sent for each in loft.upload()] == [True]
    assert logged(loft, "sweep") == saved(loft, "sweep") == [1, 2]
    assert loft.get_trial("sweep", "a").state == "finished"
