"""`serve PATH...` and `serve --demo`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (Teaches NumPy the model's dtype.)
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.deploy.usage import curve, refused
from tests.support import events, needs
from tests.support.people import Visitor
from tests.support.relay import Relay
from tests.support.server import wait_for
from tests.support.trees import noise, same


def test_real_logs_and_a_real_model_are_served_and_outlast_a_restart(start_server):
    corpus, file = needs.shared("corpus/events"), needs.model_folder() / "model.safetensors"
    model, server, boards = load_file(file), start_server(corpus, file), []
    assert len(model) == 272
    for _ in range(2):
        with server.connect() as loft:
            [version], [board] = loft.versions("model"), loft.boards.list()
            assert same(sorted(loft.load(version).items()), sorted(model.items()))
            scalars = [each for each in loft.series("events") if each.plugin == "scalars"]
        drawn = events.Board(server.http + board.service_address, server.token)
        for each in scalars:
            assert drawn.json("plugin/scalars/scalars", run=each.trial, tag=each.tag)
        boards.append((drawn.url, len(scalars)))
        server.restart()
    assert boards[0] == boards[1] and scalars
    with Relay(server) as relay, relay.connect() as loft:
        assert loft.save("again", model).sent_bytes == 0
    assert relay.moved_bytes < version.size_bytes / 1000


def test_a_folder_is_followed_and_a_file_that_changed_becomes_a_version(start_server, tmp_path):
    logs, file = tmp_path / "logs", tmp_path / "weights.v2.safetensors"
    logs.mkdir()
    save_file({"w": noise(0)}, file)
    server = start_server(logs, file)
    with server.connect(retry_s=60) as loft:
        [board] = loft.boards.list()
        events.append(logs / "run", events.curve([(0, 4), (1, 2)]))
        wait_for(lambda: loft.series("logs"))
        assert curve(server.http, server.token, board) == [4, 2]

        save_file({"w": noise(1)}, file)
        server.restart()
        assert [each.number for each in loft.versions("weights.v2")] == [1, 2]
        assert same(loft.load("weights.v2"), {"w": noise(1)})


def test_paths_with_one_name_are_kept_apart(start_server, tmp_path):
    for seed, folder in enumerate(["a", "b"]):
        events.append(tmp_path / folder / "logs", events.curve([(0, seed)]))
        np.save(tmp_path / folder / "model.npy", noise(seed))
    with start_server(*sorted(tmp_path.glob("[ab]/*"))).connect() as loft:
        assert [each.name for each in loft.experiments()] == ["a/logs", "b/logs"]
        assert same([loft.load("a/model"), loft.load("b/model")], [noise(0), noise(1)])


def test_a_path_that_cannot_be_served_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    assert "notes.txt" in refused(tmp_path / "data", tmp_path / "notes.txt")
    assert "does not exist" in refused(tmp_path / "data", tmp_path / "absent")


def test_the_demo_trains_once_and_all_that_it_prints_works(start_server):
    server = start_server("--demo")
    printed = wait_for(lambda: "Each link logs in" in server.log() and server.log())
    browser = Visitor(server, browser=True)
    board = browser.get(re.search(r"http://\S+/login/once\S+", printed)[0]).headers["Location"]
    assert len(browser.get(f"{board}data/runs").json()) == 5

    commands = re.findall(r"^  (TENSORLOFT_DATA=.*)$", printed, re.MULTILINE)
    assert len(commands) == 4
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in commands:
        assert subprocess.check_output(["env", f"PATH={path}", *shlex.split(command)])

    with server.restart().connect() as loft:
        assert {each.number for each in loft.trees()} == {24}
        assert len(loft.boards.list()) == 1
        *learnt, diverged = loft.summary("demo")
        assert all(each.scalars["accuracy"].last > 0.95 for each in learnt)
        assert np.isnan(diverged.scalars["loss"].last)
        found = {
            each.name: [(e.kind, e.step) for e in loft.get_trial("demo", each.name).findings()]
            for each in loft.experiment("demo").trials
        }
        assert found.pop("two-bugs") == [("frozen", 50), ("spike", 475)]
        assert found.pop("lr-1")[-1][0] == "nonfinite"
        assert not any(found.values())
