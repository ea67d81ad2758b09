"""docs/deploy.md, held to the server that it describes."""

import re

from prometheus_client.metrics import MetricWrapperBase

from tensorloft_server.runtime import metrics
from tests.support import needs

PAGE = (needs.ROOT / "docs/deploy.md").read_text()


def test_every_metric_is_listed():
    ours = [each for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)]
    listed = re.findall(r"^\| `(tensorloft_\w+?)(?:_total)?`", PAGE, re.MULTILINE)
    assert sorted(listed) == sorted(each.describe()[0].name for each in ours)
