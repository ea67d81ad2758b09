"""A start that is killed at each step of its migrations is finished by the next."""

import itertools

import pytest

from tests.faults.sweeping import BACKENDS
from tests.promises import contents
from tests.promises.thawing import ARCHIVES, transplant, unpack
from tests.support.backends import arguments_for
from tests.support.trees import noise, same


def killed_starts(new_server, count, record_property):
    """Yield servers whose first start was killed, at `count` of its steps, or with None at each."""
    counted = new_server()
    counted.arm()
    steps = counted.start().disarm()
    counted.stop()
    assert {"create table", "alter table", "commit"} <= set(steps)
    stride = len(steps) // count if count else 1
    chosen = range(1 + stride // 2, len(steps) + 1, stride)[:count]
    kills = 0
    for number in chosen:
        server = new_server()
        server.arm(number, "kill")
        taken = server.start().disarm()
        print(f"kill at step {number}:", ", ".join(taken))  # Shown if the test fails.
        # Only what goes on in the background after the start may come too late for it.
        kills += len(taken) >= number
        assert len(taken) >= number or number > steps.index("committed") + 1
        yield server
        server.stop()
    record_property("faults", kills)


@pytest.mark.parametrize("count", [3, pytest.param(None, id="everywhere", marks=pytest.mark.soak)])
@pytest.mark.parametrize("backends", BACKENDS)
def test_a_first_start_that_is_killed_is_finished_by_the_next(
    new_faulty, backends, count, request, record_property
):
    def new_server():
        return new_faulty(*arguments_for(backends, request))

    for server in killed_starts(new_server, count, record_property):
        with server.connect() as loft:
            assert same(loft.load(loft.save("t", noise(0))), noise(0))
            assert [user.name for user in loft.access.users()] == ["admin"]
            assert loft.fsck(deep=True) == []


@pytest.mark.soak
@pytest.mark.parametrize("backends", BACKENDS)
def test_an_upgrade_that_is_killed_loses_nothing(
    new_faulty, backends, tmp_path, request, record_property
):
    frozen, folders = {}, (tmp_path / str(number) for number in itertools.count())

    def new_server():
        frozen.update(unpack(ARCHIVES[0], folder := next(folders)))
        transplant(folder / "data", arguments := arguments_for(backends, request))
        return new_faulty(*arguments, data=folder / "data")

    for server in killed_starts(new_server, None, record_property):
        assert contents.observe(server, frozen["token"], server.data.parent) == frozen["seen"]
        with server.connect() as admin:
            assert admin.fsck(deep=True) == []
