"""The page of a trial's tables, images and text."""

import html
import re

import pytest

from tests.server.web.test_pages import next_query, pages, rows  # noqa: F401
from tests.support import events
from tests.support.people import Visitor

MARKUP = "<script>alert(1)</script>"


def link(page, rel):
    return html.unescape(re.search(f'rel="{rel}" href="(.*?)"', page)[1])


@pytest.fixture
def media(pages, loft):  # noqa: F811
    return lambda query="", status=200: pages(
        f"trials/{loft.get_trial('sweep', 'a').id}/media{query}", status
    )


def test_tables_are_read_by_step(media, loft):
    with loft.trial("sweep", "a") as trial:
        trial.flush()
        assert "No tables, images or text yet" in media()
        trial.log_table("samples", [{"items": "early"}], 0)
        trial.log_table("samples", [{"prompt": f"p{n}", "score": n} for n in range(120)], 10)
        trial.log_table("samples", [{"prompt": MARKUP, MARKUP: [1, None]}], 10)
        trial.log_text(MARKUP, MARKUP, 5)

    last = media()
    assert rows(last)[:2] == [["p0", "0", ""], ["p1", "1", ""]]
    assert rows(media(next_query(last)))[-1] == [MARKUP, "", "[1, null]"]
    assert rows(media(link(last, "previous-step"))) == rows(media("?step=9")) == [["early"]]
    assert rows(media("?find=P119")) == [["p119", "119", ""]]
    text = media("?kind=text")
    assert MARKUP not in last + text and f">{html.escape(MARKUP)}</pre>" in text
    media("?tag=nothing", 404), media("?step=x", 400)


def test_each_image_of_a_step_is_served_with_its_caption(media, loft, server):
    files = [b"GIF89a%d" % n for n in range(50)]
    with loft.trial("sweep", "a") as trial:
        trial.log_image("a&b", files, 3, caption=[f"<{n}>" for n in range(50)])

    first = media()
    both = first + media(link(first, "more"))

    assert re.findall("<figcaption>&lt;(.*?)&gt;", both) == list(map(str, range(50)))
    sources = list(map(html.unescape, re.findall('<img src="(/w/.*?)"', both)))
    for at in 0, 17, 49:
        reply = Visitor(server, server.token).get(sources[at])
        assert (reply.text.encode(), reply.headers["Content-Type"]) == (files[at], "image/gif")


def test_an_event_files_image_that_is_markup_is_only_a_download(media, loft, server, tmp_path):
    image = {"width": 1, "height": 1, "encoded_image_string": b"<svg onload='alert(1)'/>"}
    events.append(tmp_path / "a", events.summary(0, tag="i", image=image))
    loft.sync(tmp_path, "sweep")
    source = html.unescape(re.search('<img src="(/w/.*?)"', media())[1])
    headers = Visitor(server, server.token).get(source).headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Security-Policy"].startswith("sandbox")
