"""Every command that a message, a docstring or a page names exists, and so do its options."""

import ast
import html
import re

import click

from tensorloft._cli.main import cli
from tests.support.needs import ROOT

FILLED_IN = "VALUE"
QUOTED = re.compile(r"`tensorloft ([^`]*)`|: tensorloft (.*)|<(?:code|pre)>\s*tensorloft ([^<\n]*)")


def texts(path):
    """Yield a file's strings, with a placeholder for whatever is filled in."""
    source = path.read_text(encoding="utf-8")
    if path.suffix == ".html":
        yield html.unescape(re.sub(r"\{\{.*?\}\}|\{%.*?%\}", FILLED_IN, source))
        return
    waiting = [ast.parse(source)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                e.value if isinstance(e, ast.Constant) else FILLED_IN for e in node.values
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        else:
            waiting += ast.iter_child_nodes(node)


def is_command(line):
    words, command = line.split(), cli
    while isinstance(command, click.Group) and words and re.match("[a-z]", words[0]):
        command = command.get_command(click.Context(command), words.pop(0))
    if command is None:
        return False
    known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    shown = {re.match(r"[a-z-]+", word)[0] for word in words if re.match("--[a-z]", word)}
    return shown <= known | {"--help"}


def test_the_check_refuses_a_command_or_an_option_that_does_not_exist():
    assert is_command("alias remove VALUE@VALUE --expected=3")
    assert not any(map(is_command, ["unalias VALUE", "alias unset VALUE", "gc --empty"]))


def test_every_command_that_a_message_names_exists():
    files = [
        path
        for folder in ("client/tensorloft", "server/tensorloft_server")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html") and "_pb2" not in path.name
    ]
    named = {
        (path.name, "".join(match))
        for path in files
        for text in texts(path)
        for match in QUOTED.findall(text)
    }
    assert ("service.py", "alias remove VALUE@VALUE") in named
    assert sorted(each for each in named if not is_command(each[1])) == []
