"""What a script that comes from another tracker does every day."""

import io
import math
import threading

import numpy as np
import pytest

import tensorloft
from tests.support import needs

PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)


def steps(loft, tag="loss", name="a"):
    return loft.scalars("sweep", name, tag, raw=True).steps.tolist()


def pixels_of(image):
    return np.asarray(needs.module("PIL.Image").open(io.BytesIO(image.encoded)))


def test_without_a_step_log_goes_on_from_the_greatest_so_far(loft):
    with loft.trial("sweep", "a") as trial:
        trial.log_text("hello", "before any step")
        trial.log({"loss": 1})
        trial.log({"loss": 1})
        trial.log({"loss": 1}, 10)
        trial.log({"accuracy": 1}, 2)
        trial.log_text("hello", "with step 10")
        with pytest.raises(tensorloft.InvalidInput):
            trial.log({"loss": object()})
        trial.log({"loss": 1})
    assert steps(loft) == [0, 1, 10, 11]
    assert [each.step for each in loft.texts("sweep", "a", "hello")] == [0, 10]


def test_without_a_step_a_launch_goes_on_from_its_checkpoint_or_scores_it(loft):
    with loft.trial("sweep", "a") as trial:
        for _ in range(5):
            trial.log({"loss": 1})
        version = trial.save({"w": 1}, 2)
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        trial.log({"loss": 2})
    with loft.trial("sweep", "a") as trial:
        trial.mark_measuring(version)
        trial.log({"accuracy": 0.5})
        trial.log({"f1": 0.25})

    curve = loft.scalars("sweep", "a", "loss")
    assert (curve.steps.tolist(), curve.values.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 2])
    assert dict(loft.version(version.ref).metrics) == {"accuracy": 0.5, "f1": 0.25}


def test_threads_that_log_without_a_step_never_share_one(loft):
    with loft.trial("sweep", "a") as trial:
        threads = [
            threading.Thread(target=lambda: [trial.log({"loss": 1.0}) for _ in range(5000)])
            for _ in range(4)
        ]
        [each.start() for each in threads]
        [each.join() for each in threads]
    assert sorted(steps(loft)) == list(range(20_000))


def test_text_and_images_may_be_among_the_values(loft):
    picture = needs.module("PIL.Image").fromarray(PIXELS)
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1, "reply": 0})
        trial.log({"loss": 2, "reply": "*hi*"})
        trial.log({"val": {"array": PIXELS, "pil": picture, "floats": PIXELS / 255}})

    assert steps(loft) == [0, 1]
    assert [(each.step, each.text) for each in loft.texts("sweep", "a", "reply")] == [(1, "*hi*")]
    for tag, expected in ("array", PIXELS), ("pil", PIXELS), ("floats", PIXELS):
        [image] = loft.images("sweep", "a", f"val/{tag}")
        assert image.step == 2 and (pixels_of(image) == expected).all()


def test_a_batch_is_an_image_for_each(loft):
    batch = np.stack([PIXELS, PIXELS + 1, PIXELS + 2])
    with loft.trial("sweep", "a") as trial:
        trial.log_image("i", batch, 0)
        trial.log_image("i", needs.module("torch").tensor(batch).permute(0, 3, 1, 2), 1)
        trial.log({"i": list(batch)}, 2)
    found = loft.images("sweep", "a", "i")
    assert [each.step for each in found] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert (np.stack(list(map(pixels_of, found))) == np.concatenate([batch] * 3)).all()


def test_a_matplotlib_figure_is_drawn(loft):
    figure = needs.module("matplotlib.figure").Figure((2, 1), dpi=50, facecolor="red")
    axes = figure.add_axes((0.5, 0.5, 0.1, 0.1), xticks=[], yticks=[])
    with loft.trial("sweep", "a") as trial:
        trial.log_image("plot", figure, 0)
        trial.log({"plot": axes})
    found = loft.images("sweep", "a", "plot")
    assert [(each.step, each.width, each.height) for each in found] == [(0, 100, 50), (1, 100, 50)]
    assert pixels_of(found[1])[0, 0].tolist() == [255, 0, 0, 255]


def test_images_keep_their_captions(loft):
    with loft.trial("sweep", "a") as trial:
        trial.log_image("i", PIXELS, 0, caption="two\nlines é")
        trial.log_image("i", [PIXELS, PIXELS], 1, caption=np.array([7, 3]))
        trial.log({"i": [tensorloft.Image(PIXELS, "own"), PIXELS]})
    found = [(each.step, each.caption, each.height) for each in loft.images("sweep", "a", "i")]
    assert found == [(0, "two\nlines é", 4), (1, "7", 4), (1, "3", 4), (2, "own", 4), (2, "", 4)]


def test_a_table_reads_back_as_rows_whatever_form_it_had(loft):
    rows = [{"prompt": "é\0", "score": 2**62 + 1}, {"prompt": "b", "score": 1}]
    frame = needs.module("pandas").DataFrame(rows)
    with loft.trial("sweep", "a") as trial:
        trial.log_table("t", rows, 3)
        trial.log_table("t", iter(rows), 3)
        trial.log_table("t", [list(row.values()) for row in rows], 2, columns=["prompt", "score"])
        trial.log_table("t", {"prompt": ["é\0", "b"], "score": np.array([2**62 + 1, 1])}, 1)
        trial.log({"t": frame})
        trial.log({"t": rows})
        trial.log_table("odd", [{"a": np.float32("nan")}, {"b": np.eye(1), 1: None}])
        trial.log_table("odd", [], columns=["a"])

    found = [(each.step, each.columns, each.rows) for each in loft.tables("sweep", "a", "t")]
    assert found == [(step, ["prompt", "score"], rows) for step in (1, 2, 3, 3, 4, 5)]
    odd = [(each.columns, each.rows) for each in loft.tables("sweep", "a", "odd")]
    expected = [(["a", "b", "1"], [{"a": math.nan}, {"b": [[1.0]], "1": None}]), (["a"], [])]
    assert repr(odd) == repr(expected)
    assert len(loft.tables("sweep", "a", "t", min_step=3, max_step=3)) == 2
    with pytest.raises(tensorloft.NotFound, match="has no table 'x'; it has 't', 'odd'"):
        loft.tables("sweep", "a", "x")


def test_trials_and_curves_come_as_dataframes(loft):
    needs.module("pandas")
    hparams = {"lr": 0.1, "name": "resnet", "loss": "l2", "seed": 2**62 + 1}
    with loft.trial("sweep", "a", hparams=hparams, labels=["x"]) as trial:
        trial.log({"loss": 1, "acc": 0.5})
        trial.log({"loss": 3})
    with loft.trial("sweep", "b") as trial:
        trial.log({"loss": 2}, 2**60)

    trials = loft.trials_dataframe("sweep")
    first = trials.iloc[0]
    assert (first["name"], first["hparam('name')"], first["labels"]) == ("a", "resnet", ["x"])
    assert (first["loss"], first["last('loss')"], first["min('loss')"]) == ("l2", 3, 1)
    assert trials["seed"].tolist() == [2**62 + 1, None]
    assert trials["acc"].isna().tolist() == trials["lr"].isna().tolist() == [False, True]
    assert trials["created"].dt.year.min() > 2000
    assert loft.trials_dataframe(where="name == 'z'").empty
    curves = loft.scalars_dataframe("sweep", tags=["loss"])
    assert curves[["trial", "tag", "step", "value"]].values.tolist() == [
        ["a", "loss", 0, 1],
        ["a", "loss", 1, 3],
        ["b", "loss", 2**60, 2],
    ]
    assert len(loft.scalars_dataframe("sweep", "a")) == 3
    with pytest.raises(tensorloft.NotFound, match="they have 'acc', 'loss'"):
        loft.scalars_dataframe("sweep", tags="los")


def test_a_dataframe_keeps_the_labels_of_its_rows(loft):
    pandas = needs.module("pandas")
    frame = pandas.DataFrame({"task": ["a", "a", "b"], "n": [1, 3, 2**60 + 1]})
    gaps = {"text": ["x", None], "time": pandas.to_datetime(["2020-01-01", None])}
    cases = [
        (frame[:2].describe()[:2], ["index", "n"], [["count", 2.0], ["mean", 2.0]]),
        (frame.groupby("task").agg({"n": ["min"]})[:1], ["task", "n/min"], [["a", 1]]),
        (frame.groupby("task")[["task"]].count()[:1], ["task (index)", "task"], [["a", 2]]),
        (frame.set_index(["task", "n"])[:1], ["task", "n"], [["a", 1]]),
        (frame.set_index("task")[:0], ["task", "n"], []),
        (frame[frame.n > 3].assign(f=math.nan), ["task", "n", "f"], [["b", 2**60 + 1, math.nan]]),
        (pandas.DataFrame(gaps)[1:], ["text", "time"], [[None, None]]),
    ]
    with loft.trial("sweep", "a") as trial:
        for given, *_ in cases:
            trial.log({"t": given})
    for table, (_, columns, rows) in zip(loft.tables("sweep", "a", "t"), cases, strict=True):
        assert table.columns == columns
        assert repr([list(row.values()) for row in table.rows]) == repr(rows)


def test_an_image_of_another_range_is_scaled_and_a_file_is_read(loft, tmp_path):
    pillow, shades = needs.module("PIL.Image"), np.array([[0, 51, 204, 255]], np.uint8)
    pillow.fromarray(shades).save(path := tmp_path / "a.png")
    deep = shades.astype(np.uint16) * 257
    overshot = np.array([[-0.1, 0.2, 0.8, 1.1]])
    given = [shades * 1.0, shades / 127.5 - 1, deep, pillow.fromarray(deep), overshot, path]
    with loft.trial("sweep", "a") as trial:
        trial.log_image("i", given)
        trial.log({"i": tensorloft.Image(str(path))})
        with pytest.raises(tensorloft.InvalidInput, match=r"b\.png.*check its path"):
            trial.log_image("i", tmp_path / "b.png")
    found = [pixels_of(each).tolist() for each in loft.images("sweep", "a", "i")]
    assert found == [shades.tolist()] * 7


def test_many_curves_are_read_in_few_calls_and_a_typo_shows_the_nearest(loft, monkeypatch):
    needs.module("pandas")
    with loft.trial("sweep", "a") as trial:
        for step in range(3):
            trial.log({f"layer{n:03}/norm": n + step / 4 for n in range(250)})
        for step in range(100_001):
            trial.log({"layer100/long": 1.0}, step)
    calls, read = [], loft._session.runs.ReadScalars
    monkeypatch.setattr(loft._session.runs, "ReadScalars", lambda e: calls.append(e) or read(e))
    points = loft.scalars_dataframe("sweep")
    assert len(calls) == 4
    assert (points.tag == "layer100/long").sum() == 100_001
    short = points[points.tag != "layer100/long"]
    expected = [[f"layer{n:03}/norm", s, n + s / 4] for n in range(250) for s in range(3)]
    assert short[["tag", "step", "value"]].values.tolist() == expected
    assert len(loft.scalars_dataframe("sweep", samples=2)) == 2 * 251
    with pytest.raises(tensorloft.NotFound, match="it has 'layer217/norm'"):
        loft.scalars("sweep", "a", "layer217/nrom")
    with pytest.raises(tensorloft.NotFound, match="they have 'layer217/norm'"):
        loft.scalars_dataframe("sweep", tags="Layer217/norm")


def test_a_trial_that_must_exist_goes_on_after_its_last_step(loft):
    for resume in "allow", "must", "must":
        with loft.trial("sweep", "a", resume=resume) as trial:
            trial.log({"loss": 1})
            trial.log({"loss": 1})
    assert loft.scalars("sweep", "a", "loss").steps.tolist() == list(range(6))
    with loft.trial("sweep", "a", resume="must") as trial:
        trial.mark_started()
        trial.log({"loss": 1})
        assert trial.step == 0


def test_a_checkpoint_behind_the_counted_step_is_warned_of_once(loft, caplog):
    with loft.trial("sweep", "a") as trial:
        for epoch in range(3):
            trial.log({"loss": 1})
            trial.save({"w": epoch}, epoch)
            trial.log({"accuracy": 1})
    assert caplog.text.count("has counted to") == 1
    assert "at step 1, but `log` was called with no step and has counted to 2" in caplog.text


def test_keep_best_deletes_nothing_by_the_scores_of_earlier_weights(loft):
    with loft.trial("sweep", "a") as trial:
        for epoch, loss in enumerate([3, 4, 1, 5]):
            trial.log({"loss": loss + 1}), trial.log({"loss": loss})
            trial.save({"w": epoch}, epoch, keep_best=1, metric="loss")
    assert sorted(each.step for each in trial.versions()) == [0, 1, 2, 3]


def test_closing_on_the_way_of_an_exception_is_a_failure(loft):
    def train(name, **options):
        trial = loft.trial("sweep", name)
        try:
            trial.log({"loss": 1})
            if name != "retried":
                raise MemoryError("no more")
        finally:
            trial.close(**options)

    with pytest.raises(MemoryError):
        train("meant", failed=False)
    try:
        train("died")
    except MemoryError:
        train("retried")
    states = {each.name: each.state for each in loft.trials("sweep")}
    assert states == {"meant": "finished", "died": "failed", "retried": "finished"}
    assert loft.get_trial("sweep", "died").attempt().error.startswith("MemoryError: no more")
