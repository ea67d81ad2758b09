"""Why an attempt died."""

import signal
from contextlib import suppress

import pytest

from tensorloft.proto.v1 import runs_pb2 as pb
from tests.support.receiver import Receiver
from tests.support.server import wait_for

KEY = "hf_" + "a1B" * 12


@pytest.mark.parametrize(
    ("opening", "ending", "status", "first_line"),
    [
        ("if True:", "raise MemoryError('no more')", 1, "MemoryError: no more"),
        ("if True:", "sys.exit(3)", 3, "It exited with status 3."),
        ("with trial:", "sys.exit('no data')", 1, "It exited with status 1: no data"),
        ("if True:", "signal.raise_signal(signal.SIGTERM)", 143, "It was ended by SIGTERM."),
        ("with trial:", "signal.raise_signal(signal.SIGTERM)", 143, "It was ended by SIGTERM."),
    ],
)
def test_a_job_says_what_ended_it(loft, run, opening, ending, status, first_line):
    script = f"""
        def main():
            trial = tensorloft.connect().trial(NAME, "a")
            {opening}
                trial.log({{"loss": 1}}, 7)
                print("the last line")
                {ending}
        main()
    """
    run(script, status)
    trial = loft.get_trial("e", "a")
    [attempt] = trial.attempts()
    assert (attempt.state, attempt.exit_code, attempt.last_step) == ("failed", status, 7)
    assert attempt.error.splitlines()[0] == first_line
    assert trial.output().startswith("the last line\n")


def test_a_traceback_is_whole_masked_and_bounded(loft):
    def train():
        try:
            raise KeyError("first")
        except KeyError as error:
            raise RuntimeError(f"refused {KEY} \0\udc80" + " long" * 50_000 + " end") from error

    with suppress(RuntimeError), loft.trial("e", "a") as trial:
        train()
    error = trial.attempt().error
    assert error.startswith("RuntimeError: refused *** ")
    assert error.endswith("long end")
    assert "in train" in error
    assert "KeyError: 'first'" in error
    assert KEY not in error
    assert len(error) < 18_000


def test_each_attempt_keeps_its_own_end(loft):
    def launch():
        trial = loft.trial("e", "a")
        trial.log({"loss": 1}, 1)
        assert trial.attempts()[-1].exit_code is trial.attempts()[-1].error is None
        return trial

    with suppress(KeyboardInterrupt), launch():
        raise KeyboardInterrupt
    launch().close(failed=True)
    launch().close(error="the loss is NaN")
    launch().close()
    interrupted, closed, told, finished = loft.get_trial("e", "a").attempts()
    assert (interrupted.exit_code, "SIGINT" in interrupted.error) == (130, True)
    assert (closed.exit_code, closed.error) == (None, "The program closed the trial as failed.")
    assert (told.state, told.error) == ("failed", "the loss is NaN")
    assert (finished.exit_code, finished.error) == (0, None)


def test_a_killed_job_has_its_last_lines_and_when_it_was_last_heard_from(loft, job, cli):
    script = """
        import tensorloft._transport.outbox.reports as reports
        reports.HEARTBEAT_S = 0.4
        trial = tensorloft.connect().trial(NAME, "a")
        trial.log({"loss": 1}, 3)
        print("in the buffer still")
        print("\\r10%\\r20%", end="", file=sys.stderr)
        time.sleep(100)
    """
    trial = loft.trial("e", "a", capture=False)
    trial.close()
    with job(script) as process:
        wait_for(lambda: trial.output() == "in the buffer still\n20%")
        process.send_signal(signal.SIGKILL)
    followed = cli("trial", "logs", "e", "a", "--follow")
    assert followed.stdout == "in the buffer still\n20%\n"
    assert "crashed at step 3. Its heartbeat stopped" in followed.stderr
    attempt = trial.attempt()
    assert f"last heard from at {attempt.ended:%Y-%m-%d %H:%M:%S} UTC" in attempt.error
    assert attempt.exit_code is None


def test_of_several_ranks_the_first_to_fail_is_shown_and_announced(loft):
    ranks = [loft.trial("e", "a") for _ in range(3)]
    with Receiver() as receiver:
        hook = loft.webhooks.add(receiver.url)
        for rank in ranks:
            rank.log({"loss": 1}, 1)
            rank.flush()
        for number, error in (1, MemoryError("<!channel> no more")), (0, OSError()), (2, OSError()):
            with suppress(type(error)), ranks[number]:
                raise error
        [message] = receiver.wait(1)
        loft.webhooks.remove(hook)
    assert ranks[0].attempt() == ranks[0].attempts()[1]
    assert ranks[0].attempt().error.startswith("MemoryError")
    assert (message["error"], message["exit_code"]) == ("MemoryError: <!channel> no more", 1)
    assert "no more" in message["text"]
    assert "raise error" in message["text"]
    assert "<!channel>" not in message["text"]


def test_a_repeated_or_bare_report_of_failure_is_taken(loft):
    runs = loft._session.runs
    trial_id = runs.OpenTrial(pb.OpenTrialRequest(experiment="e", name="a")).trial.id
    for key, cause in ("k", {"exit_code": 9}), ("k", {"summary": "later"}), ("l", None):
        report = {"attempt_key": key, "state": pb.ATTEMPT_STATE_FAILED, "cause": cause}
        runs.ReportAttempt(pb.ReportAttemptRequest(trial_id=trial_id, **report))
    errors = [each.error for each in loft.get_trial("e", "a").attempts()]
    assert errors == ["It exited with status 9.", "It failed without reporting a reason."]
