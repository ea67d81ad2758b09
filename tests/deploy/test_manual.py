"""docs/deploy.md, held to the server that it describes."""

import re

import click
from prometheus_client.metrics import MetricWrapperBase

from tensorloft._cli.serve import serve_command
from tensorloft_server.runtime import metrics
from tests.support import needs

PAGE = (needs.ROOT / "docs/deploy.md").read_text()


def shown_default(option):
    default = option.default
    if isinstance(default, str | int | float) and not option.is_flag:
        return f"`{default}`".replace(".0`", "`")
    return "The user's data folder" if callable(default) else ""


def test_every_setting_is_listed_with_its_default():
    listed = re.findall(r"^\| `(--[\w-]+)` \|([^|]*)\|", PAGE, re.MULTILINE)
    options = [each for each in serve_command.params if isinstance(each, click.Option)]
    assert {name: default.strip() for name, default in listed} == {
        each.opts[0]: shown_default(each) for each in options
    }


def test_every_metric_is_listed():
    ours = [each for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)]
    listed = re.findall(r"^\| `(tensorloft_\w+?)(?:_total)?`", PAGE, re.MULTILINE)
    assert sorted(listed) == sorted(each.describe()[0].name for each in ours)
