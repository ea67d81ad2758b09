"""The examples of docs/rpc.md, run as they are printed."""

import base64
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensorloft._core.errors import WIRE_ERRORS
from tensorloft_server.rpc.admission import SLOTS
from tests.support import needs

PAGE = (needs.ROOT / "docs/rpc.md").read_text()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def board(server, workspace, monkeypatch):
    monkeypatch.setenv("TENSORLOFT_ADDRESS", server.address)
    monkeypatch.setenv("TENSORLOFT_TOKEN", server.token)
    monkeypatch.setenv("TENSORLOFT_WORKSPACE", workspace)
    made = {}
    exec(example("python"), made)
    with made["loft"]:
        return made["board"]


def test_grpcurl_lists_the_services_and_fetches_a_board_a_treedef_and_a_tensor(board):
    needs.program("grpcurl")
    environment = {**os.environ, "BOARD": board.id}
    output = subprocess.check_output(["sh", "-ec", example("sh")], env=environment, text=True)
    assert set(re.findall(r"^\| `(\w+(?:\.\w+)+)`", PAGE, re.MULTILINE)) <= set(output.split())
    assert f'"/proxy/{board.id}/"' in output
    assert "PY_TREE_KIND_DICT" in output
    assert base64.b64encode(np.arange(6, dtype="<f4").tobytes()).decode() in output


def test_node_lists_boards_and_reads_a_tensor_from_the_protos_alone(board, tmp_path):
    node, npm = needs.program("node"), needs.program("npm")
    shutil.copytree(Path(__file__).with_name("node"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(needs.ROOT / "proto", tmp_path / "proto")
    (tmp_path / "example.mjs").write_text(example("js"))
    quietly = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-update-notifier"]
    subprocess.run([npm, "ci", *quietly], cwd=tmp_path, check=True)
    output = subprocess.check_output([node, "example.mjs", "proto"], cwd=tmp_path, text=True)
    assert output.splitlines() == [f"{board.id} STATE_RUNNING", "float32 [3] 3 4 5"]


def test_the_page_has_every_error_and_the_present_limits():
    for kind, wire in WIRE_ERRORS.items():
        row = f"| `{wire.reason}` | `{wire.grpc_status}` | {wire.http_status} | `{kind.__name__}` |"
        assert row in PAGE
    assert f"{SLOTS['stream']} streams and {SLOTS['call']} other calls" in PAGE
