import json

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from tensorboard.backend import http_util
from werkzeug import Request

from tensorloft_server.boards.worker import fast_json

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(VALUES)
@example([(1.7e9, 2**40, 0.1), (1e22, 0, -0.0)])
@example([float("nan"), float("-inf")])
@example({1: b"bytes", "set": {2, 1}, "numpy": np.float64(0.1), "large": 2**70})
def test_the_quick_json_is_what_tensorboard_would_have_sent(value):
    quick, stock = (
        respond(Request.from_values(), [value], "application/json").get_data()
        for respond in (fast_json.respond, http_util.Respond)
    )

    assert repr(json.loads(quick)) == repr(json.loads(stock))
