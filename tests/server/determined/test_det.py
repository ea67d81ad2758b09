"""Determined's own command line, unmodified."""

import json
import os
import re
import subprocess

import pytest
import yaml

from tests.support import needs
from tests.support.people import Visitor


@pytest.fixture
def det(server, tmp_path):
    program = needs.program("det")
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{tmp_path}/opened"\n')
    browser.chmod(0o700)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "XDG_CONFIG_HOME": str(tmp_path),
        "DET_MASTER": server.http,
        "BROWSER": str(browser),
        "PYTHONUNBUFFERED": "1",
    }

    def start(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [program, *map(str, arguments)]
        # With no terminal of its own, it reads a password from standard input.
        return subprocess.Popen(
            command, env=environment, text=True, start_new_session=True, **pipes
        )

    def run(*arguments, input="", status=0):
        with start(*arguments) as process:
            output, errors = process.communicate(input)
        assert process.returncode == status, output + errors
        assert "Traceback" not in errors
        assert "does not match" not in errors and "less than" not in errors
        return output + errors * bool(status)

    run.start = start
    return run


def test_det_takes_a_board_through_its_whole_life(
    det, server, loft, workspace, sweep, ada, tmp_path
):
    assert "0.38.1" in det("--version")
    det("user", "login", ada.name, input=f"{ada.password}\n")
    assert ada.name in det("user", "whoami")

    started = det("tensorboard", "start", sweep.id, "--no-browser", "--config", "idle_timeout=10m")
    [board] = loft.boards.list()
    assert (board.username, board.experiment_ids) == (ada.name, [sweep.id])

    [listed] = json.loads(det("tensorboard", "list", "--json", "-w", workspace))
    assert (listed["id"], listed["state"], listed["workspaceName"]) == (
        board.id,
        "RUNNING",
        workspace,
    )

    det("tensorboard", "set", "priority", board.id[:8], 7)
    config = det("tensorboard", "config", board.id)
    assert "priority: 7\n" in config
    assert yaml.safe_load(config) == {
        "description": "sweep",
        "idle_timeout": "10m0s",
        "resources": {"priority": 7, "resource_pool": "shared", "slots": 0},
        "tensorboard_args": [],
    }

    det("tensorboard", "open", board.id)
    link = (tmp_path / "opened").read_text().strip()
    assert link == re.search(r"running at: ([^\s\x1b]+)", started)[1]
    browser = Visitor(server, browser=True)
    assert browser.get(link).headers["Location"] == board.service_address
    assert browser.get(board.service_address).headers["Location"].startswith("/login?next=/proxy/")
    runs = browser.log_in(ada).get(f"{board.service_address}data/runs").json()
    assert sorted(name[-1] for name in runs) == ["a", "b"]

    last = det("tensorboard", "logs", board.id, "--tail", 1).splitlines()[0]
    assert re.fullmatch(rf"\[\S+Z\] +\|\| INFO: {ada.name} set the priority to 7", last)
    with det.start("tensorboard", "logs", board.id, "-f") as following:
        assert f"launched by {ada.name}" in following.stdout.readline()
        det("tensorboard", "kill", board.id)
        assert f"killed by {ada.name}" in following.stdout.read()
    assert following.returncode == 0
    assert re.search(f"{board.id}.*TERMINATED.*killed by", det("tensorboard", "list"))

    assert "failed to prepare launch params" in det(
        "tensorboard", "start", sweep.id, "--config", "colour=red", status=1
    )
    det("user", "logout")
    assert [each.description for each in loft.access.tokens(ada.name)] == ["", "browser"]
