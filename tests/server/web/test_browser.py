"""The console in Chromium."""

import re

import numpy as np
import pytest

from tests.support import needs
from tests.support.people import new_person

MARKUP = '"><img src=x><script>alert(1)</script><b>'


@pytest.fixture(scope="module")
def chromium():
    program, api = needs.program("chromium"), needs.module("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])
        yield browser
        browser.close()


@pytest.fixture
def page(chromium, server):
    """A page that must load nothing from another host."""
    context = chromium.new_context(base_url=server.http)
    context.set_default_timeout(90_000)
    requested = []
    context.on("request", lambda request: requested.append(request.url))
    yield context.new_page()
    context.close()
    assert all(url.startswith((server.http, "data:", "blob:")) for url in requested), requested


def log_in(page, person):
    page.goto("/")
    page.get_by_label("User name").fill(person.name)
    page.get_by_label("Password").fill(person.password)
    page.get_by_role("button", name="Log in").click()
    page.get_by_role("heading", name="Boards", exact=True).wait_for()


def test_a_user_logs_in_launches_a_board_sees_a_curve_and_kills_it(page, server, loft, workspace):
    for experiment in "sweep", "left out":
        with loft.trial(experiment, "lr-0.1") as trial:
            for step in range(50):
                trial.log({"loss": 1 / (step + 1)}, step=step)
    ada = new_person(server, "correct horse", roles={workspace: "editor"})

    log_in(page, ada)
    page.get_by_title("Workspace").click()
    page.get_by_role("link", name=workspace).click()
    page.get_by_role("link", name="Choose experiments").click()
    launch = page.get_by_role("button", name="Launch board")
    page.get_by_label("Choose sweep").check()
    page.get_by_text("1 experiment chosen").wait_for()
    launch.click()

    page.wait_for_url("**/proxy/**")
    [board] = loft.boards.list()
    assert (board.username, board.description) == (ada.name, "sweep")
    # The Scalars tab draws in SVG, so the curve's own points can be read.
    page.goto(f"{board.service_address}#scalars")
    curve = page.locator("tf-scalar-card .line-plot .render-area path[d]").first
    curve.wait_for(state="attached")
    heights = [float(y) for y in re.findall(r",(-?[\d.]+)", curve.get_attribute("d"))]
    assert 40 < len(heights) <= 50  # Those far outside the chart are not drawn.
    assert heights == sorted(set(heights))  # The loss falls, and a screen's y points down.

    page.goto(f"/w/{workspace}/boards")
    page.get_by_role("button", name="Kill").click()
    page.get_by_text(f"killed by {ada.name}").wait_for()
    page.goto(board.service_address)
    page.get_by_role("heading", name="This board has ended").wait_for()

    page.locator("summary").click()
    page.get_by_role("button", name="Log out").click()
    page.get_by_role("heading", name="Log in").wait_for()


def test_markup_in_any_name_shows_as_text_on_every_page(page, server, loft, workspace):
    space = loft.access.add_workspace(f"{MARKUP}{workspace}").id
    ada = new_person(server, "secret", name=f"{MARKUP}{workspace}", roles={space: "editor"})
    with server.connect(token=ada.token, workspace=space) as client:
        client.access.create_token(MARKUP)
        with client.trial(MARKUP, MARKUP) as trial:
            trial.log_hparams({MARKUP: MARKUP})
            trial.log({MARKUP: 1.0}, step=1)
        for value in 0.0, 1.0:
            tree = {MARKUP: np.full(2, value), "text": f"<b>{value}"}
            client.save(MARKUP, tree, metadata={MARKUP: MARKUP})
        board = client.boards.launch([client.experiment(MARKUP).id], wait=False)
        client.boards.kill(board.id)

    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    log_in(page, ada)
    seen, waiting = set(), [f"{server.http}/w/{space}/boards", f"{server.http}/account"]
    while waiting:
        url = waiting.pop()
        # One page of each kind, and a comparison with and without its other side.
        kind = re.sub(r"\?.*", "", url), "against" in url
        if kind in seen:
            continue
        seen.add(kind)
        assert page.goto(url).status == 200
        assert MARKUP in page.locator("main").inner_text(), url
        assert page.locator("b, body script, img:not(.brand img)").count() == 0, url
        links = page.eval_on_selector_all("a[href]", "links => links.map(each => each.href)")
        waiting += [each for each in links if f"/w/{space}/" in each]
    assert len(seen) == 11
    assert complaints == []
