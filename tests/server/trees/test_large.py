import numpy as np
import pytest

from benchmarks.harness import peak_mb
from tensorloft._transport.lanes.choice import LANES


@pytest.mark.soak
def test_a_tensor_over_2_gib_makes_the_trip_with_the_server_under_400_mb(
    start_server, record_property
):
    array = np.arange(2**29 + 1001, dtype=np.uint32)
    server = start_server()
    with server.connect() as loft:
        assert loft.save("t", array).sent_bytes == array.nbytes > 2**31
        assert np.array_equal(loft.tensor("t")[-2000::3], array[-2000::3])
        assert np.array_equal(loft.tensor("t")[1:], array[1:])
    for lane in LANES:
        with server.connect(lane=lane) as loft:
            assert np.array_equal(loft.load("t"), array)
    record_property("server MB", peak_mb(server.process.pid))
    assert peak_mb(server.process.pid) < 400
