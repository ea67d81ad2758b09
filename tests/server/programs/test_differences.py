"""The order of a diff, its path and its limit, and a folder's files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorloft import InvalidInput, NotFound

ONES = np.ones(4, np.float32)


@pytest.fixture
def changed(loft):
    for small, large, moment in (1, 1, 1), (1.01, 2, 900):
        model = {"l.1.w": ONES * small, "l.10.w": ONES * large, "bn.running_var": ONES * moment}
        loft.save("m", {"adam": [ONES * moment], "model": model, "a_step": moment})


def test_the_models_largest_changes_come_first(loft, changed):
    names = [path[-1] for path in loft.diff("m@1", "m@2")]
    assert names == ["l.10.w", "l.1.w", "bn.running_var", 0, "a_step"]


def test_a_diff_takes_a_path_and_a_limit(loft, cli, changed):
    assert list(loft.diff("m@1", "m@2", limit=1)) == [("model", "l.10.w")]
    assert list(loft.diff("m@1", "m@2", ("adam", 0))) == [("adam", 0)]
    assert list(loft.diff("m@1", "m@2", path="model.l.1")) == [("model", "l.1.w")]
    printed = cli("diff", "m@1", "m@2", "--path", " model ", "--limit", 2).stdout
    assert [line.split()[0] for line in printed.splitlines()[1:]] == ["model.l.10.w", "model.l.1.w"]
    with pytest.raises(NotFound, match="anything at 'modle'"):
        loft.diff("m@1", "m@2", "modle")
    with pytest.raises(InvalidInput, match="limit"):
        loft.diff("m@1", "m@2", limit=0)


def test_a_diff_says_which_side_is_not_finite(loft):
    loft.save("m", np.array([np.nan, np.nan, 1])), loft.save("m", np.array([np.nan, 1, 1]))
    [found] = loft.diff("m@1", "m@2").values()
    assert (found.nonfinite_before_count, found.nonfinite_after_count) == (2, 1)


def test_a_diff_of_folders_has_the_files_that_differ(loft, cli, tmp_path):
    def push(weights, **files):
        save_file({"w": weights}, tmp_path / "model.safetensors")
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return loft.push(tmp_path, "m")

    first = push(ONES, config_json='{"eps": 1}', README_md="same", optimizer_bin="old")
    second = push(ONES, config_json='{"eps": 2}', optimizer_bin="longer", notes_txt="new")
    third = push(ONES * 2)

    found = loft.diff(first, second)
    assert {each.file: each.status for each in found.values()} == {
        "config.json": "changed",
        "notes.txt": "added",
        "optimizer.bin": "changed",
    }
    assert found["optimizer.bin"].after == "a file of 6 B"
    assert list(loft.diff(second, third)) == [("w",)]
    assert [each.file for each in loft.diff(first, third, "notes.txt").values()] == ["notes.txt"]
    assert cli("diff", "m@1", "m@2").stdout.splitlines()[1].startswith("config.json ")
