"""The Python examples of each page run as one script, and its commands and links exist.

A comment on the line before a block can say `not run`, or `needs` and a package.
"""

import os
import re
import shlex

import click
import pytest

from tensorloft._cli.main import cli
from tensorloft._core.limits import LIMITS
from tests.support import needs
from tests.support.jobs import JAX, TORCH
from tests.support.server import CLIENT_FORKS

PAGES = sorted([*needs.ROOT.glob("*.md"), *needs.ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
FORKS = {
    **dict.fromkeys(["torch", "lightning", "transformers"], TORCH),
    **dict.fromkeys(["flax", "orbax.checkpoint"], JAX),
}


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(note, code) for note, language, code in found if language in languages]


def scripts():
    """Yield each page's plain examples, and those again with each example that needs more."""
    for page in PAGES:
        runnable = [(note, code) for note, code in blocks(page, "python") if note != "not run"]
        for need in sorted({note for note, _ in runnable}):
            script = "\n".join(code for note, code in runnable if note in ("", need))
            yield pytest.param(page, need.removeprefix("needs "), script, id=f"{page.name} {need}")


@pytest.mark.parametrize(("page", "package", "script"), list(scripts()))
def test_the_examples_run(server, workspace, start_server, tmp_path, page, package, script):
    if package:
        needs.module(package)
    if page.name == "README.md":  # Its stub names no workspace.
        server, workspace = start_server(), ""
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    settings = {
        "TENSORLOFT_ADDRESS": server.address,
        "TENSORLOFT_TOKEN": server.token,
        "TENSORLOFT_WORKSPACE": workspace,
        "no_proxy": "127.0.0.1",
    }
    forks = FORKS.get(package, CLIENT_FORKS)
    done = forks.run("example.py", cwd=tmp_path, env={**os.environ, **settings})
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_that_is_shown_exists(page):
    shown = "\n".join(code for _, code in blocks(page, "sh", "console"))
    for line in re.findall(r"^(?:\$ | *|\S+/bin/)tensorloft (.*)", shown, re.MULTILINE):
        words, command = shlex.split(line.removesuffix("\\"), comments=True), cli
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        assert command, line
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall("^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_table_of_limits_is_the_codes():
    page = (needs.ROOT / "docs/limits.md").read_text(encoding="utf-8").lower()
    listed = re.findall(r"^\| ([^|]+) \| ([\d,]+)(?: \(.*\))? \|$", page, re.MULTILINE)
    assert listed == [(limit.what.lower(), f"{limit.maximum:,}") for limit in LIMITS]
