"""The pages of findings, of the map of updates, and of two runs' first difference."""

import html
import re

import numpy as np

from tests.server.web.test_pages import pages, rows  # noqa: F401
from tests.support.people import Visitor
from tests.support.walks import Walk


def cells(page):
    """The style, the address and the title of each cell of the map."""
    found = re.findall(r'<a class="([^"]*)" href="([^"]*update\?[^"]*)" title="([^"]*)"', page)
    return [tuple(map(html.unescape, each)) for each in found]


def saved(loft, walk, steps, **options):
    with loft.trial("sweep", "a") as trial:
        walk.save(trial, steps, **options)
        trial.findings()
    return trial


def test_a_trials_page_has_its_finding_and_a_cell_leads_to_the_comparison(server, loft, pages):  # noqa: F811
    trial = saved(loft, Walk(), range(10, 70, 10), spike_at=50)
    page = pages(f"trials/{trial.id}")

    assert "layers.2.w changed about" in page.partition("Updates of the weights")[0]
    assert len(cells(page)) == 8 * 5
    assert "NaN or inf" not in page
    [(_, address, title)] = [each for each in cells(page) if "spike" in each[0]]
    assert title.startswith("layers.2.w, step 50: ")
    admin = Visitor(server, server.token)
    target = admin.get(address).headers["Location"]
    assert "ref=sweep%2Fa%405&against=sweep%2Fa%404" in target
    assert [row[0] for row in rows(admin.get(target).text)] == ["layers[2].w"]


def test_the_map_outlives_retention_and_keeps_a_spike_among_many_cells(server, loft, pages):  # noqa: F811
    trial = saved(loft, Walk(layers=55), range(1, 55), spike_at=33, keep_last=2)
    found = cells(pages(f"trials/{trial.id}"))

    assert len(found) == 40 * 50
    assert not any("unknown" in style for style, *_ in found)
    [(_, address, title)] = [each for each in found if "spike" in each[0]]
    assert title.startswith("layers.2.w, step 33: ")
    kept = Visitor(server, server.token).get(address).text
    assert ("From step 32 to 33" in kept, rows(kept)[0][0]) == (True, "layers.2.w")
    assert len(cells(pages(f"trials/{trial.id}/updates?from=100"))) == 10 * 50
    assert len(cells(pages(f"trials/{trial.id}/updates?find=LAYERS.54."))) == 2 * 50
    assert "No tensor matches" in pages(f"trials/{trial.id}/updates?find=absent")
    assert "abandoned" in pages(f"trials/{trial.id}/update?at=0", 404)


def test_the_page_of_a_first_difference_has_the_step_tensors_and_hyperparameters(loft, pages):  # noqa: F811
    for name, spike_at in ("a", None), ("b", 30):
        with loft.trial("sweep", name) as trial:
            trial.log_hparams({"clip": name})
            Walk().save(trial, [10, 20, 30, 40], spike_at=spike_at)
    page = pages("difference?a=sweep/a&b=sweep/b")
    assert "The runs first differ at step 30" in page
    assert (rows(page)[0], rows(page)[-1][0]) == (["clip", "a", "b"], "layers.2.w")
    assert "The runs are equal" in pages("difference?a=sweep/a&b=sweep/a")
    assert 'id="b-problem"' in pages("difference?a=sweep/a&b=sweep/c", 404)


def test_changes_are_against_the_parent_and_say_which_side_has_the_nan(loft, pages):  # noqa: F811
    def launch(values, **resume):
        with loft.trial("sweep", "a") as trial:
            trial.resume(**resume) if resume else trial.mark_started()
            for step, value in values.items():
                trial.save({"w": np.full(2, value)}, step)

    launch({10: 1.0, 20: 2.0, 30: np.nan})
    launch({40: 3.0, 50: 4.0}, version="sweep/a@2")
    launch({60: 5.0})

    links = re.findall(r"%40(\d)&amp;against=[^\"]*%40(\d)", pages("versions?name=sweep/a"))
    assert links == [("5", "4"), ("4", "2"), ("3", "2"), ("2", "1")]
    assert 'value="sweep/a@2"' in pages("diff?ref=sweep/a@4")
    page = pages("diff?ref=sweep/a@4&against=@3")
    assert "sweep/a@3</a>, at step 30, has NaN" in page
    assert rows(page)[0][:2] == ["w", "Not finite before"]


def test_a_comparison_of_folders_names_the_files_that_differ(loft, pages, tmp_path):  # noqa: F811
    for text in "{}", "[]":
        (tmp_path / "config.json").write_text(text)
        loft.push(tmp_path, "m")
    page = pages("diff?ref=m@2&against=@1")
    assert "1 file differs" in page
    assert rows(page)[0][:2] == ["config.json", "Changed"]
