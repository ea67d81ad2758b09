"""A spool that a release left still uploads. The archives are never written again.

In `format-2`, an offline launch of `sweep/a` logged steps 1 to 4, saved 2 and 4, and ended. The
next resumed, logged and saved step 5, and was killed. Two ranks saved `sweep/ranks` together, and
one save belongs to no trial.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

ARCHIVES = sorted(Path(__file__).with_name("spools").glob("*.tar.xz"))


@pytest.mark.parametrize("sender", ["upload", "launch"])
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_released_spool_is_sent_whole(start_server, tmp_path, archive, sender):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    with start_server().connect(spool=tmp_path / "spool") as loft:
        if sender == "launch":
            with loft.trial("sweep", "a") as trial:
                assert trial.resume_step() == 5
        assert {each.sent for each in loft.upload()} == {True}

        trial = loft.get_trial("sweep", "a")
        assert loft.scalars("sweep", "a", "loss").values.tolist() == [1, 2, 3, 4, 5]
        assert [each.text for each in loft.texts("sweep", "a", "notes")] == ["first launch"]
        assert trial.hparams == {"lr": 0.5}
        assert [(each.state, each.resumed_from) for each in trial.attempts()] == [
            ("finished", None),
            ("crashed", "sweep/a@2"),
        ]
        assert [loft.load(each)["w"].tolist() for each in trial.versions()] == [[2], [4], [5]]
        np.testing.assert_equal(loft.load("sweep/ranks"), {"w": [0, 1]})
        assert loft.load("plain") == {"kept": True}
    assert not list(tmp_path.glob("spool/*.journal"))
