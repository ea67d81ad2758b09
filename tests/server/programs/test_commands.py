import json

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def versions(loft):
    loft.save("m", {"layers": [np.float32([3, 4])], "odd\x1b[2J": np.float32([np.nan]), "lr": 0.5})
    loft.save("m", {"layers": [np.float32([6, 8])], "odd\x1b[2J": np.float32([np.nan]), "new": "x"})


def test_stats_prints_a_row_for_each_tensor(cli):
    header, first, odd = cli("stats", "m@1").stdout.splitlines()
    assert header.split()[-3:] == ["NORM", "NAN", "INF"]
    assert first.split() == ["layers.0", "float32", "[2]", "3", "4", "3.5", "0.5", "5", "0", "0"]
    assert odd.startswith(r"odd\x1b[2J")
    [row] = json.loads(cli("stats", "m", "--nonfinite", "--json").stdout)
    assert (row["path"], row["nan_count"], row["mean"]) == (["odd\x1b[2J"], 1, "NaN")


def test_diff_prints_a_row_for_each_leaf_that_differs(cli):
    lines = cli("diff", "m@1", "m@2").stdout.splitlines()
    assert [line.split()[:4] for line in lines[1:]] == [
        ["layers.0", "changed", "float32[2]", "4"],
        ["new", "added", "'x'"],
        ["lr", "removed", "0.5"],
    ]
    rows = json.loads(cli("diff", "m@1", "m@2", "--json").stdout)
    assert (rows[0]["path"], rows[0]["max_abs"], rows[1]["max_abs"]) == (["layers", 0], 4, None)


def test_compute_prints_a_value_a_batch_or_what_it_saved(cli, loft):
    assert cli("compute", "-norm(a['layers'][0])", " a = m@1 ").stdout == "-5.0\n"
    done = cli("compute", "a['layers'][0]", "a=m@1", "a=m@2", "--batch", "a", "--json")
    assert json.loads(done.stdout) == {"value": [[3, 4], [6, 8]], "tensors_read": 2, "ref": None}
    assert "layers.0    8.0" in cli("compute", "x.max()", "x=m", "--map-leaves").stdout
    done = cli("compute", "sum(x) / len(x)", "x=m@1", "x=m@1", "--map-leaves", "--save-as", "mean")
    assert done.stdout.startswith("Saved mean@1")
    assert loft.diff("m@1", "mean") == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["a", "m@1"], "NAME=REF"), (["open(a)", "a=m"], "cannot call open"), (["a", "a=x"], "x")],
)
def test_compute_says_what_is_wrong(cli, arguments, cause):
    done = cli("compute", *arguments, check=False)
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)
