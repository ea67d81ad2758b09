"""A board in Chromium."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from tensorboardX import SummaryWriter

from tests.server.boards import media
from tests.support import needs
from tests.support.services import free_port

sync_api = needs.module("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=needs.program("chromium"),
            args=["--no-proxy-server", "--enable-unsafe-swiftshader"],
        )
        opened = browser.new_page(viewport={"width": 1400, "height": 900})
        opened.set_default_timeout(60_000)
        yield opened
        browser.close()


@pytest.fixture
def prefixed(start_server):
    """A server behind a reverse proxy, which serves it under /team and nothing elsewhere."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/team/"):
                self.send_error(404)
                return
            behind = http.client.HTTPConnection("127.0.0.1", port)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            behind.request(self.command, self.path.removeprefix("/team"), body, dict(self.headers))
            reply = behind.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())
            behind.close()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        port = free_port()
        public = f"http://127.0.0.1:{proxy.server_port}/team"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield start_server("--public-url", public, "--http-port", port)
        proxy.shutdown()


def test_the_projector_draws_synced_and_saved_embeddings_under_a_prefix(prefixed, page, tmp_path):
    random, faults, answered = np.random.default_rng(0), [], set()
    with SummaryWriter(str(tmp_path / "logs" / "a&b #1+")) as writer:
        labels, images = [f"word{n}" for n in range(49)], random.random((49, 3, 1, 1))
        writer.add_embedding(random.random((49, 8)), labels, np.tile(images, (8, 8)), tag="50%")
    with prefixed.connect() as loft:
        with loft.trial("saved", "a") as trial:
            trial.save({"embed": {"weight": random.random((60, 12), np.float32)}}, 1)
        synced = loft.boards.launch([loft.sync(tmp_path / "logs").id])
        saved = loft.boards.launch([loft.experiment("saved").id], pool="process")
        urls = {49: loft.boards.url(synced.id), 60: loft.boards.share(saved.id, weights=True).url}
    page.on("response", lambda reply: answered.add(urlsplit(reply.url).path.split("/")[-1]))
    page.on("response", lambda reply: reply.status >= 400 and faults.append(reply.url))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.set_viewport_size({"width": 1000, "height": 600})  # It is drawn without a GPU.

    for point_count, url in urls.items():
        page.goto(f"{url}#projector")
        projector = page.frame_locator("iframe").frame_locator("iframe")
        expect(projector.locator(".numDataPoints")).to_have_text(str(point_count))
        expect(projector.locator("#total-variance")).to_contain_text("%")

    assert faults == []
    assert {"tensor", "metadata", "sprite_image"} <= answered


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
    page.get_by_role("button", name="Launch a new board like it").click()

    page.wait_for_url(lambda url: "/proxy/" in url and board.id not in url)
    assert page.url.startswith(server.http + loft.boards.list()[-1].service_address)
