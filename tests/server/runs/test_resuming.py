"""The order of writers, and what a resumed run hides."""

import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.events import T0, append, curve, opening, scalar, start_marker

LATER = T0 + 60


def flat(steps, value):
    return [(step, value) for step in steps]


@pytest.fixture(params=["in order", "newest first"])
def shown(request, loft, tmp_path):
    """Sync files one at a time, and return a curve's points. Names run against the clock."""

    def shown(*files, tag="loss", raw=False):
        numbered = [(9 - number, data) for number, data in enumerate(files)]
        for number, data in numbered if request.param == "in order" else reversed(numbered):
            append(tmp_path, data, number)
            loft.sync(tmp_path, "runs")
        series = loft.scalars("runs", ".", tag, raw=raw)
        return list(zip(series.steps.tolist(), series.values.tolist(), strict=True))

    return shown


def test_a_resumed_run_gives_one_forward_curve_and_keeps_the_old_tail(shown):
    first, second = flat(range(0, 151, 10), 1), flat([110, 120], 2)
    assert shown(curve(first), curve(second, LATER)) == first[:11] + second
    assert shown(raw=True) == first + second


def test_a_new_first_step_merges_the_writers(shown):
    files = curve(flat([1, 3], 1)), curve(flat([2], 2), LATER)
    assert shown(*files) == [(1, 1), (2, 2), (3, 1)]


def test_within_a_writer_steps_are_sorted_and_the_last_write_wins(shown):
    written = [(0, 1), (2, 1), (4, 1), (1, 1), (2, 5), (0, 6), (0, 7)]
    assert shown(curve(written)) == [(0, 7), (1, 1), (2, 5), (4, 1)]
    assert shown(raw=True) == written


def test_a_writer_that_began_before_the_others_last_point_hides_nothing(shown):
    first = curve(flat(range(4), 1)) + scalar(0, 0, "another tag", LATER + 1)
    assert shown(first, curve([(1, 2)], LATER)) == [(0, 1), (1, 2), (2, 1), (3, 1)]


def test_a_start_marker_hides_from_its_step_in_every_series(shown):
    first = curve(flat([0, 10, 20, 30], 1)) + scalar(10, 1, "eval") + scalar(30, 1, "eval")
    second = opening(LATER) + start_marker(15, LATER) + scalar(25, 2, wall_time=LATER)
    assert shown(first, second) == [(0, 1), (10, 1), (25, 2)]
    assert shown(tag="eval") == [(10, 1)]


def test_a_start_marker_from_a_concurrent_writer_hides_nothing(shown):
    first = opening() + scalar(5, 1, wall_time=LATER + 1)
    assert shown(first, opening(LATER) + start_marker(0, LATER)) == [(5, 1)]


def test_a_series_may_be_hidden_altogether(shown, loft):
    assert shown(curve([(5, 1)]), opening(LATER) + start_marker(0, LATER)) == []
    assert len(loft.scalars("runs", ".", "loss", samples=1)) == 0
    assert loft.summary("runs")[0].scalars == {}


def test_each_resume_hides_the_tails_of_all_before_it(shown):
    files = curve(flat(range(9), 1)), curve(flat([6, 7], 2), LATER), curve([(3, 3)], LATER + 60)
    assert shown(*files) == [(0, 1), (1, 1), (2, 1), (3, 3)]


def test_a_logging_client_resumes_a_file_and_another_client(loft, tmp_path):
    append(tmp_path, curve(flat(range(9), 1)))
    loft.sync(tmp_path, "runs")
    for value, steps in (2, [5, 6, 7]), (3, [6]):
        with loft.trial("runs", ".") as trial:
            for step in steps:
                trial.log({"loss": value}, step)
    assert loft.scalars("runs", ".", "loss").values.tolist() == [1, 1, 1, 1, 1, 2, 3]


def test_clients_that_log_side_by_side_hide_nothing(loft):
    with loft.trial("runs", "t") as first, loft.trial("runs", "t") as second:
        second.log({"loss": 2}, 0)
        second.flush()
        for step in range(3):
            first.log({"loss": 1}, step)
    assert loft.scalars("runs", "t", "loss").values.tolist() == [2, 1, 1]


WRITERS = st.lists(
    st.tuples(
        st.integers(0, 30), st.none() | st.integers(0, 9), st.lists(st.integers(0, 9), max_size=6)
    ),
    min_size=1,
    max_size=4,
    unique_by=lambda writer: writer[0],
).filter(lambda writers: any(steps for _, _, steps in writers))


@given(WRITERS)
def test_any_writers_read_as_the_rule_says(loft, tmp_path, writers):
    folder, name = tmp_path / uuid.uuid4().hex, uuid.uuid4().hex
    for number, (began, marker, steps) in enumerate(writers):
        data = opening(T0 + began) + (b"" if marker is None else start_marker(marker))
        for index, step in enumerate(steps):
            data += scalar(step, began * 10 + index, wall_time=T0 + began + index)
        append(folder, data, number)
    loft.sync(folder, name)

    kept = []
    for began, marker, steps in sorted(writers, key=lambda writer: writer[0]):
        cuts = [] if marker is None else [marker]
        cuts += [step for step in steps[:1] if step in [each[0] for each in kept]]
        kept = [each for each in kept if each[2] >= began or each[0] < min(cuts, default=99)]
        kept += [(step, began * 10 + i, began + len(steps) - 1) for i, step in enumerate(steps)]
    series = loft.scalars(name, ".", "loss")
    assert list(zip(series.steps, series.values, strict=True)) == sorted(
        {step: value for step, value, _ in kept}.items()
    )
