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
