"""A folder that is written again while its background push is under way."""

import shutil

import pytest

from tensorloft import InvalidInput
from tensorloft._api.files import Push
from tensorloft._formats.holding import held
from tests.client.formats.files import write_folder


def test_rewriting_a_file_in_place_is_refused_with_the_remedy(tmp_path):
    with Push(write_folder(tmp_path, {"state": b"first"})).read() as encoded:
        [source] = (holding := held(encoded)).sources
    (tmp_path / "state").write_bytes(b"the second")
    with pytest.raises(InvalidInput, match="delete the folder before you write the next"):
        list(source.chunks())
    holding.release()


def test_deleting_the_folder_first_stores_every_checkpoint(loft, tmp_path):
    folder, pushes = tmp_path / "state", []
    with loft.trial("sweep", "a") as trial:
        for step in range(4):
            shutil.rmtree(folder, ignore_errors=True)
            pushes.append(trial.push_async(write_folder(folder, {"state": b"%d" % step}), step))
    for step, push in enumerate(pushes):
        loft.pull(push.result(), tmp_path / f"out{step}")
        assert (tmp_path / f"out{step}/state").read_bytes() == b"%d" % step
