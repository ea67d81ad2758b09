"""Capturing stdout and stderr."""

import io
import logging
import os
import pty
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from rich.console import Console
from rich.live import Live
from tqdm import tqdm

from tensorloft._core.kept_output import HEAD_BYTES, TAIL_BYTES
from tensorloft._core.terminal import Screen, fold
from tensorloft._transport.recording.taps import Tap
from tensorloft._transport.recording.transcript import Transcript
from tests.support.server import wait_for


def test_output_is_copied_in_order_and_the_streams_are_left_as_they_were(loft, capsys, cli):
    streams, before = (sys.stdout, sys.stderr), [dict(vars(e)) for e in (sys.stdout, sys.stderr)]
    logger = logging.Logger("made earlier")
    logger.addHandler(logging.StreamHandler())
    with loft.trial("e", "a") as trial:
        capsys.readouterr()
        print("one")
        logger.error("two")
        sys.stdout.writelines(["thr", "ee é\n", "\x1b[31mred\x1b[0m\n", "no end"])
        assert (sys.stdout, sys.stderr) == streams
        assert capsys.readouterr() == ("one\nthree é\n\x1b[31mred\x1b[0m\nno end", "two\n")
    print("after")
    assert [vars(each) for each in streams] == before
    assert trial.output() == "one\ntwo\nthree é\nred\nno end\n"
    assert (trial.output(tail=2), trial.output(tail=0)) == ("red\nno end\n", "")
    assert cli("trial", "logs", "e", "a", "-n", "1").stdout == "no end\n"


def test_capture_goes_on_in_a_notebooks_later_cells(loft, monkeypatch):
    """IPython 9 wraps `write` for a cell, calls `pre_run_cell`, and puts the old `write` back."""
    callbacks = []
    events = SimpleNamespace(callbacks={"pre_run_cell": callbacks})
    events.register = lambda name, callback: callbacks.append(callback)
    shell = SimpleNamespace(events=events)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(sys, "stdout", stream := io.StringIO())

    def cell(code):
        original = stream.write
        stream.write = lambda text: original(text)
        for callback in callbacks:
            callback(None)
        result = code()
        stream.write = original
        return result

    trial = cell(lambda: loft.trial("e", "a"))
    cell(lambda: print("second"))
    cell(lambda: (print("third"), trial.close()))
    assert trial.output().endswith("second\nthird\n")
    assert stream.getvalue() == "second\nthird\n"


def test_capture_can_be_turned_off(loft):
    with loft.trial("e", "a", capture=False) as trial:
        print("private")
    assert (trial.output(), trial.system_metrics()) == ("", {})


def test_each_launch_has_its_output_from_its_opening_and_a_reader_leaves_none(loft):
    for word in "first", "second":
        trial = loft.trial("e", "a")
        print(word)
        trial.log({"loss": 1}, 1)
        trial.close()
    reader = loft.trial("e", "a")
    print("reading")
    reader.close()
    first, _ = trial.attempts()
    assert (trial.output(first), trial.output()) == ("first\n", "second\n")


def test_stdout_is_tapped_only_while_a_trial_captures_it(run):
    """In a process of its own, since other packages that the tests import tap it too."""
    script = """
        loft, tapped = tensorloft.connect(), []
        for capture in False, True:
            with loft.trial(NAME, "a", capture=capture):
                tapped.append("write" in vars(sys.stdout))
        say(tapped, "write" in vars(sys.stdout))
    """
    assert run(script)[0] == "[False, True] False\n"


def test_following_gives_each_line_once_and_ends_with_the_attempt(loft):
    with loft.trial("e", "a") as trial:
        print("one\ntwo")
        following = trial.follow_output(tail=1)
        assert next(following) == "two\n"
        print("three")
    assert list(following) == ["three\n"]


def test_a_flood_keeps_its_beginning_and_its_end(loft, capsys):
    with loft.trial("e", "a") as trial:
        for number in range(40_000):
            print(f"{number} {'é.' * 40}")
            if number in (100, 25_000, 30_000):
                trial.flush()
    capsys.readouterr()
    lines = trial.output().splitlines()
    [gap] = [at for at, line in enumerate(lines) if "left out" in line]
    numbers = [int(line.split()[0]) for line in lines[:gap] + lines[gap + 1 :]]
    assert numbers == [*range(gap), *range(40_001 - len(lines) + gap, 40_000)]
    assert 0.9 < len("\n".join(lines[:gap]).encode()) / HEAD_BYTES <= 1
    assert 0.9 < len("\n".join(lines[gap + 1 :]).encode()) / TAIL_BYTES <= 1


def test_progress_bars_leave_their_last_state():
    screen, file, lines = Screen(), io.StringIO(), []
    file.write = lambda text: lines.append(screen.feed(text))
    for _ in tqdm(range(30), "plain", file=file, mininterval=0):
        pass
    assert "".join(lines).count("plain") == 1
    assert "30/30" in "".join(lines)

    file = io.StringIO()
    for _ in tqdm(range(3), "outer", file=file, mininterval=0):
        for _ in tqdm(range(9), "inner", file=file, mininterval=0, leave=False):
            pass
    with Live("", console=Console(file=file, force_terminal=True), auto_refresh=False) as live:
        for step in range(9):
            live.update(f"train {step}\ntest {step}", refresh=True)
    outer, *rest = fold(file.getvalue()).strip().splitlines()
    assert outer.startswith("outer: 100%")
    assert [each.strip() for each in rest if each.strip()] == ["train 8", "test 8"]
    assert fold("1/2 [=>]\b\b\b\b\b\b\b\b\r2/2 [==]\r\nnext\r\n") == "2/2 [==]\nnext\n"


def test_secrets_are_masked_though_they_are_written_in_pieces(capsys):
    tap = Tap()
    transcript, text = Transcript(tap), ""
    edge = "-----{} PRIVATE KEY-----\n"
    for piece in "key hf_", "a1B" * 12, "\n", edge.format("BEGIN"), "QUJD\n", edge.format("END"):
        print(piece, end="")
        text += "".join(part.text for part in transcript.take(is_last=False))
    print("done")
    tap.close()
    assert text + transcript.take(is_last=True)[0].text == "key ***\n***\ndone\n"


def test_many_open_trials_and_a_row_without_end_take_bounded_memory(capsys):
    taps = [Tap() for _ in range(50)]
    for number in range(5000):
        print(number)
    for tap in taps:
        tap.close()
    assert sum(len(tap.writes) for tap in taps) <= 8 * 4096
    assert [taps[-1].writes[at][1] for at in (0, -2)] == ["0", "4999"]
    screen = Screen()
    assert "".join(screen.feed("word " * 1000) for _ in range(100))
    assert len(screen.unfinished) <= 64_000


def test_a_terminal_pdb_forks_and_subprocesses_work_as_without_it(server, workspace, loft):
    script = """
        import os, pdb, subprocess, sys, tensorloft
        with tensorloft.connect().trial("e", "a"):
            print("isatty", sys.stdout.isatty(), os.isatty(2), flush=True)
            subprocess.run(["echo", "subprocess"], stdout=sys.stdout)
            if not (child := os.fork()):
                print("child", "write" in vars(sys.stdout), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            pdb.set_trace()
            print("end")
    """
    env = {"TENSORLOFT_ADDRESS": server.address, "TENSORLOFT_TOKEN": server.token}
    env = {**os.environ, **env, "TENSORLOFT_WORKSPACE": workspace}
    ours, theirs = pty.openpty()
    os.write(ours, b"p 6 * 7000\nc\n")
    command = sys.executable, "-c", textwrap.dedent(script)
    subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, timeout=100)
    os.write(theirs, b"MARK")
    shown = b""
    while b"MARK" not in shown:
        shown += os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert b"isatty True True\r\nsubprocess\r\nchild False\r\n" in shown
    assert b"42000" in shown
    output = loft.get_trial("e", "a").output()
    assert output.startswith("isatty True True\n")
    assert output.endswith("42000\nend\n")


@pytest.mark.parametrize("is_killed", [True, False])
def test_output_and_the_cause_wait_in_the_spool_within_a_bound(loft, job, cli, spool, is_killed):
    script = """
        sys.stdout = open(os.devnull, "w")
        trial = tensorloft.connect().trial(NAME, "a")
        trial.log({"loss": 1}, 1)
        for number in range(16):
            print(f"{number} {'.' * 1000}\\n" * 500, end="")
            trial.flush()
        print("the last line")
        input()
    """

    def spooled():
        return b"".join(each.read_bytes() for each in sorted(spool.glob("*/output-*"))[-1:])

    with job(script, TENSORLOFT_OFFLINE="1") as process:
        wait_for(lambda: b"the last line" in spooled())
        process.kill() if is_killed else process.communicate()
    assert sum(each.stat().st_size for each in spool.glob("*/output-*")) < 5 * 2**20
    cli("upload", str(spool), env={"TENSORLOFT_SPOOL": str(spool)})
    trial = loft.get_trial("e", "a")
    assert trial.output().startswith("0 ...")
    assert f"15 {'.' * 1000}\nthe last line\n" in trial.output()
    assert ("heartbeat" if is_killed else "EOFError") in trial.attempt().error
    assert not list(spool.glob("*.journal"))


def test_output_of_a_deleted_trial_fails_nothing(loft):
    with loft.trial("e", "a") as trial:
        trial.flush()
        loft.delete_trial("e", "a")
        print("to nobody")
        trial.flush()
    assert not loft._session.options.spool.journal_paths()
