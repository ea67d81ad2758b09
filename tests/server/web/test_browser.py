"""The console in Chromium."""

import re
from urllib.parse import urlencode

import numpy as np
import pytest
from safetensors.numpy import load_file

from tensorloft.proto.v1.runs_pb2 import LogRequest, OpenTrialRequest
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tests.server.web import scene
from tests.support import needs
from tests.support.backends import arguments_for
from tests.support.people import new_person
from tests.support.server import wait_for

MARKUP = '"><img src=x><script>alert(1)</script><b>'
# `hidden` has the key figures that are out of view, and the names that scrolling takes out of it.
LAYOUT = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const hidden = (selector) => all(selector).filter((each) => {
    const box = each.getBoundingClientRect();
    return box.left < 0 || box.right > innerWidth;
  }).map((each) => each.innerText);
  const figures = hidden("td.name + td, .buttons td button");
  for (const table of all(".scroll")) table.scrollLeft = 9999;
  return {
    width: document.documentElement.scrollWidth,
    isDark: getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128,
    addresses: all("a[href], form").map((each) => each.href?.baseVal === undefined
      ? each.href ?? new URL(each.getAttribute("action") ?? "", location).href
      : new URL(each.href.baseVal, location).href),
    hidden: [...figures, ...hidden("td.name, td:first-child")],
  };
}"""
NO_PAGE = re.compile("/download|/metadata|/output|#")


@pytest.fixture(scope="module")
def chromium():
    program, api = needs.program("chromium"), needs.module("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=["--no-proxy-server"],
            ignore_default_args=["--disable-back-forward-cache"],
        )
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

    page.goto(f"/w/{workspace}/boards?mine=1")
    page.get_by_role("button", name="Kill").click()
    page.get_by_text("will stop for everyone").wait_for()
    assert not loft.boards.get(board.id).exit_status
    page.get_by_role("button", name="Kill").click()
    page.wait_for_url("**/boards?mine=1")
    page.get_by_text(f"killed by {ada.name}").wait_for()
    page.goto(board.service_address)
    page.get_by_role("heading", name="This board has ended").wait_for()

    page.locator("summary").click()
    page.get_by_role("button", name="Log out").click()
    page.get_by_role("heading", name="Log in").wait_for()


def test_markup_in_any_name_shows_as_text_on_every_page(page, server, loft, workspace):
    space = loft.access.add_workspace(f"{MARKUP}{workspace}").id
    ada = new_person(
        server, "secret password", name=f"{MARKUP}{workspace}", roles={space: "editor"}
    )
    loft.access.update_user(ada.name, display_name=MARKUP, admin=True)
    with server.connect(token=ada.token, workspace=space) as client:
        me = client.access.whoami()
        client.access.create_token(MARKUP)
        with client.trial(MARKUP, MARKUP) as trial:
            trial.log_hparams({MARKUP: MARKUP})
            trial.log({MARKUP: 1.0}, step=1)
        for value in 0.0, 1.0:
            tree = {MARKUP: np.full(2, value), "text": f"<b>{value}"}
            client.save(MARKUP, tree, metadata={MARKUP: MARKUP})
        board = client.boards.launch([client.experiment(MARKUP).id], wait=False)
        client.boards.kill(board.id)
        client.delete(client.save(MARKUP, {}).ref)

    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    log_in(page, ada)
    seen, waiting = set(), [f"{server.http}/w/{space}/boards", f"{server.http}/account"]
    other = loft.access.add_user(f"{MARKUP}{workspace}-2").id
    for path in (
        f"admin/users?find={workspace}",
        f"admin/users/{me.id}",
        f"admin/users/{other}/disable",
        "admin/workspaces",
        f"admin/audit?workspace={space}",
        f"w/{space}/members/{me.id}/remove",
        "admin/usage",
        f"w/{space}/trials/{trial.id}/delete",
        f"w/{space}/versions/delete?{urlencode({'ref': MARKUP})}",
    ):
        waiting.append(f"{server.http}/{path}")
    while waiting:
        url = waiting.pop()
        # One page of each kind, and a comparison with and without its other side.
        kind = re.sub(r"\?.*", "", url), "against" in url
        if kind in seen:
            continue
        seen.add(kind)
        assert page.goto(url).status == 200
        while MARKUP not in page.locator("main").inner_text():  # Other tests' rows may come first.
            assert page.locator("[rel=next]").count(), url
            page.goto(page.locator("[rel=next]").evaluate("link => link.href"))
        assert page.locator("b, body script, img:not(.brand img)").count() == 0, url
        links = page.eval_on_selector_all("a[href]", "links => links.map(each => each.href)")
        waiting += [each for each in links if f"/w/{space}/" in each and not NO_PAGE.search(each)]
    assert len(seen) == 27
    assert complaints == []


def enter(page, loft, workspace, path):
    page.goto(loft.access.login_link(f"/w/{workspace}/{path}"))


@pytest.mark.parametrize("scripts", [True, False])
def test_ticks_outlast_paging_and_choose_the_chart_and_the_board(
    chromium, loft, workspace, scripts
):
    stub = loft._session.connection.stub(RunServiceStub)
    for number in range(102):
        trial = stub.OpenTrial(OpenTrialRequest(experiment="sweep", name=f"t{number:03}")).trial
        points = {"tag": "loss", "steps": [1, 2], "values": [200, number]}
        stub.Log(LogRequest(trial_id=trial.id, writer_id="w", sequence=1, scalars=[points]))
    with chromium.new_context(java_script_enabled=scripts) as context:
        page, role = context.new_page(), "link" if scripts else "button"
        enter(page, loft, workspace, f"experiments/{trial.experiment_id}")
        page.get_by_role("link", name="last loss").click()
        page.locator("[aria-sort=descending]").wait_for()
        page.wait_for_load_state()
        page.get_by_label("Choose t100").check()
        page.get_by_role(role, name="Next").click()
        page.wait_for_url("**from=100*")
        page.get_by_label("Choose t000").check()
        page.get_by_role(role, name="Previous").click()
        assert page.get_by_label("Choose t100").is_checked()
        page.wait_for_load_state()
        assert page.locator(".legend li").all_inner_texts() == ["t000", "t100"]
        assert "csrf" not in page.url
        if scripts:
            page.get_by_label("Filter").fill("last('loss') < 3")
            page.get_by_label("Filter").press("Enter")
            page.wait_for_url("**where=*")
            page.get_by_role("link", name="t002").click()
            page.wait_for_url("**/trials/*")
            page.locator(".trail").get_by_role("link", name="sweep").click()
            page.get_by_text("3 of 102 trials").wait_for()
        page.route("**/proxy/**", lambda route: route.abort())
        page.get_by_role("button", name="Launch board").click(no_wait_after=True)
        [board] = wait_for(loft.boards.list)
    assert board.description == "sweep/t000, sweep/t100"


def went_back(page):
    """Just after a commit, Chromium refuses the command until it has swapped the new page in."""
    try:
        page.go_back(wait_until="commit")
    except Exception as error:
        if "getNavigationHistory" not in str(error):
            raise
        return False
    return True


def test_back_and_double_clicks_launch_just_the_boards_that_were_meant(page, loft, workspace):
    for experiment in "a", "b":
        loft.trial(experiment, "t").flush()
    enter(page, loft, workspace, "experiments")
    page.reload()  # Chromium does not keep a page that was loaded as a cookie was set.
    page.evaluate("window.kept = true")

    def launch_and_go_back(clicks=1):
        page.get_by_role("button", name="Launch board").click(click_count=clicks)
        page.wait_for_url("**/proxy/**", wait_until="commit")
        wait_for(lambda: went_back(page))
        wait_for(lambda: page.evaluate("document.querySelector('.launcher') !== null"))
        return [each.description for each in loft.boards.list(states="live")]

    page.get_by_label("Choose a", exact=True).check()
    assert launch_and_go_back(clicks=2) == ["a"]
    assert page.evaluate("window.kept")
    page.get_by_label("Choose b", exact=True).check()
    assert launch_and_go_back() == ["a", "b, a"]


def test_reloading_keeps_the_token_that_was_just_made(page, server):
    log_in(page, new_person(server, "secret password"))
    page.goto("/account")
    page.get_by_role("button", name="Make token").dblclick()
    secret = page.get_by_label("New token").input_value()
    page.reload()
    assert page.locator("tbody tr").count() == 3
    with server.connect(token=secret) as client:
        assert client.access.whoami()


def test_an_admin_adds_a_member_and_undoes_a_deletion_by_keyboard(page, loft, workspace):
    def press(target):
        with page.expect_navigation():
            target.press("Enter")

    def button(name):
        press(page.get_by_role("button", name=name, exact=True))

    loft.trial("sweep", "a").close()
    enter(page, loft, workspace, "members")
    press(page.get_by_role("link", name="Admin", exact=True))
    page.get_by_text("Add a user").press("Enter")
    page.get_by_label("User name").fill(f"{workspace}-ada")
    press(page.get_by_label("User name"))
    press(page.get_by_role("link", name="Workspace", exact=True))
    page.get_by_label("User name").fill(f"{workspace}-ADA")
    press(page.get_by_label("User name"))
    assert [each.username for each in loft.access.members()] == [f"{workspace}-ada"]
    assert page.get_by_role("status").inner_text() == "The role is saved."
    page.reload()
    assert page.get_by_role("status").count() == 0

    page.goto(f"/w/{workspace}/experiments/{loft.experiment('sweep').id}")
    button("Delete experiment")
    button("Delete")
    assert loft.experiments() == []
    button("Restore it")
    assert page.locator("h1").inner_text() == "sweep"


def test_a_login_keeps_the_filter_and_the_tab_with_no_script(chromium, server):
    ada, wanted = (
        new_person(server, "secret password"),
        f"{server.http}/w/1/boards?show=live#images",
    )
    with chromium.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(wanted)
        page.get_by_label("User name").fill(ada.name)
        for password, then in (
            ("wrong", "#password-problem"),
            ("secret password", "h1:text('Boards')"),
        ):
            page.get_by_label("Password").fill(password)
            page.get_by_role("button", name="Log in").click()
            page.locator(then).wait_for()
        assert page.url == wanted


@pytest.mark.parametrize(
    ("backends", "looks"),
    [
        ("postgres+s3", [("dark", 390)]),
        pytest.param(
            "sqlite+folder",
            [("light", 390), ("dark", 390), ("light", 1280), ("dark", 1280)],
            marks=pytest.mark.soak,
        ),
    ],
)
def test_every_page_fits_and_works_behind_a_prefix(
    chromium, start_server, request, tmp_path, backends, looks
):
    with scene.PrefixProxy() as proxy, chromium.new_context() as context:
        proxy.target = start_server("--public-url", proxy.url, *arguments_for(backends, request))
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        with proxy.target.connect(lane="grpc") as loft:
            paths = scene.fill(loft, tmp_path / "model")
            page.goto(loft.access.login_link())
        paths["jump"] = f"{paths['versions']}&by=step&at=70"
        for scheme, width in looks:
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            for name, path in paths.items():
                assert page.goto(f"{proxy.url}/{path}").status == 200, name
                seen = page.evaluate(LAYOUT)
                assert seen["width"] <= width, name
                assert seen["isDark"] == (scheme == "dark"), name
                assert all(each.startswith(proxy.url) for each in seen["addresses"]), name
                assert seen["hidden"] == [], name

        page.goto(f"{proxy.url}/{paths['files']}")
        for link in "model.safetensors", "Download":
            with page.expect_download() as started:
                page.get_by_role("link", name=link).click()
            weights = load_file(started.value.path())
            assert weights["model.embed_tokens.weight"].tolist() == [[1] * 4] * 8
        assert complaints == []
        page.goto(f"{proxy.url}/{paths['tensors']}")
        page.get_by_role("button", name="Projector").click()
        page.wait_for_url(f"{proxy.url}/proxy/*/#projector", wait_until="commit")
    assert "Traceback" not in proxy.target.log()
