"""`tensorloft board`."""

import json

from tests.server.boards.visits import RUNNING, TERMINATED, request


def test_a_board_goes_from_launch_to_kill_at_the_command_line(cli, loft, experiment):
    board_id, link = cli("board", "launch", " sweep", "--idle-timeout", "1.5H").stdout.split()
    short = board_id[:8].upper()

    assert loft.boards.get(board_id).state == RUNNING
    assert request(link).headers["Location"] == f"/proxy/{board_id}/"
    assert "idle timeout  5400 s" in cli("board", "show", short).stdout
    shared = cli("board", "share", short, "--expires-in", "2d").stdout.strip()
    assert request(shared).status == 200
    cli("board", "unshare", short)
    assert request(shared).status == 401

    cli("board", "kill", short)

    assert loft.boards.get(board_id).state == TERMINATED
    assert "killed by admin" in cli("board", "logs", short, "--follow", "--tail", 1).stdout
    (row,) = json.loads(cli("board", "list", "--experiment", experiment.id, "--json").stdout)
    assert (row["id"], row["state"], row["trial_ids"]) == (board_id, "STATE_TERMINATED", [])


def test_open_gives_the_browser_a_link_of_its_own(cli, board, tmp_path):
    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o700)

    printed = cli("board", "open", board.id, env={"BROWSER": str(browser)}).stdout

    for link in printed, opened.read_text():
        assert request(link.strip()).headers["Location"] == board.service_address


def test_mistakes_get_one_line_and_a_failing_status(cli, experiment):
    for arguments, words in (
        (["launch", "sweeep"], "no experiment 'sweeep'"),
        (["launch", "sweep", "--idle-timeout", "soon"], "not a duration"),
        (["kill", "ffffffff"], "not found"),
        (["kill", ""], "empty"),
    ):
        done = cli("board", *arguments, check=False)
        assert done.returncode and words in done.stderr
