"""A board in Chromium."""

import pytest

from tests.server.boards import media
from tests.support import needs

sync_api = needs.module("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=needs.program("chromium"), args=["--no-proxy-server"]
        )
        opened = browser.new_page(viewport={"width": 1400, "height": 900})
        opened.set_default_timeout(60_000)
        yield opened
        browser.close()


def test_each_tab_draws_its_data_with_no_failed_request(server, loft, page, tmp_path):
    media.write_sweep(tmp_path / "logs")
    board = loft.boards.launch([loft.sync(tmp_path / "logs", "sweep").id])
    address, faults, asked = server.http + board.service_address, [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("response", lambda reply: reply.status >= 400 and faults.append(reply.url))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("pageerror", lambda error: faults.append(str(error)))

    page.goto(loft.boards.url(board.id))

    assert page.url.startswith(address)
    for tab, drawn in (
        ("timeseries", page.locator("scalar-card line-chart").first),
        ("scalars", page.locator("tf-scalar-card .line-plot path").first),
        ("histograms", page.locator("vz-histogram-timeseries .histogram path").first),
        ("images", page.locator("tf-image-loader img[src]").first),
        ("text", page.locator("tf-text-loader strong", has_text="0.01")),
        ("hparams", page.locator("tf-hparams-table-view").get_by_text("0.010000").first),
    ):
        page.locator(f'.plugin-name[data-plugin-id="{tab}"]').click()
        expect(drawn).to_be_attached()
    assert faults == []
    assert all(url.startswith((address, "data:", "blob:")) for url in asked[1:]), asked

    loft.boards.kill(board.id)
    page.reload()
    expect(page.get_by_text("killed by admin")).to_be_visible()
    page.get_by_role("button", name="Launch a new one like it").click()

    page.wait_for_url(lambda url: "/proxy/" in url and board.id not in url)
    assert page.url.startswith(server.http + loft.boards.list()[-1].service_address)
