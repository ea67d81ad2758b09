"""The one copy that a background save holds, and the pool that its memory comes from."""

import os
import resource
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorloft import DLPackTensor, InvalidInput
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.tensors import devices, host
from tensorloft._values.tensors.buffers import BufferPool
from tests.client.values.test_dlpack import Producer
from tests.client.values.trees import LAYOUTS, Encoded, exactly, random_array
from tests.support import needs

MIB = 1 << 20
forks = pytest.mark.filterwarnings("ignore:.*fork")


def captured(size_bytes, pool, fill=1):
    return encode_tree(np.full(size_bytes, fill, np.uint8), capture=True, pool=pool)


def first_bytes(encoded):
    return np.frombuffer(next(encoded.sources[0].chunks()), np.uint8)


def test_large_arrays_of_every_layout_are_captured_exactly():
    array = np.arange(3001 * 701, dtype=">u4").reshape(3001, 701)
    tree = {name: layout(array) for name, layout in LAYOUTS.items()}
    expected = {name: np.array(each, "<u4") for name, each in tree.items()}

    stored = Encoded(tree, capture=True)
    array[:] = 0

    assert exactly(stored.load()) == exactly(expected)


def test_a_buffer_is_reused_only_once_it_is_released():
    pool = BufferPool()
    first, second = captured(MIB, pool, 1), captured(MIB, pool, 2)
    address = first_bytes(first).ctypes.data
    assert set(first_bytes(first)[::999]) == {1}

    first.release()
    first.release()
    third, fourth = captured(MIB + 100, pool, 3), captured(MIB, pool, 4)

    assert first_bytes(third).ctypes.data == address
    assert [first_bytes(each)[0] for each in (second, third, fourth)] == [2, 3, 4]
    with pytest.raises(InvalidInput, match="was released"):
        first_bytes(first)


def test_releasing_a_tree_that_was_not_copied_does_nothing():
    encoded = encode_tree(np.ones(3, np.uint8), pool=BufferPool())
    encoded.release()
    assert first_bytes(encoded).tolist() == [1, 1, 1]


def test_the_pool_keeps_only_what_recent_saves_needed():
    pool = BufferPool()
    for size in 8, 9, 10, 11:
        captured(size * MIB, pool).release()
    assert 11 * MIB <= pool.idle_bytes < 12 * MIB

    for _ in range(9):
        captured(MIB, pool).release()
    assert MIB <= pool.idle_bytes < 2 * MIB

    pool.clear()
    assert pool.idle_bytes == 0


def test_threads_that_share_a_pool_never_share_a_buffer():
    pool = BufferPool()

    def save(number):
        encoded = captured(MIB, pool, number)
        intact = (first_bytes(encoded) == number).all()
        encoded.release()
        return intact

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(save, range(200)))


@forks
def test_a_forked_child_has_its_own_buffers_and_cannot_send_its_parents():
    pool = BufferPool()
    pending = captured(MIB, pool, 1)
    captured(MIB, pool).release()

    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(InvalidInput, match="forked"):
                first_bytes(pending)
            pending.release()
            assert pool.idle_bytes == 0
            assert (first_bytes(captured(MIB, pool, 2)) == 2).all()
            status = 0
        finally:
            os._exit(status)

    assert os.waitpid(child, 0)[1] == 0
    assert (first_bytes(pending) == 1).all()


@forks
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps memory out of a fork")
def test_a_living_forked_worker_does_not_make_reuse_fault_in_new_pages():
    pool, array = BufferPool(), np.ones(12 * MIB, np.uint8)
    encode_tree(array, capture=True, pool=pool).release()
    wait, finish = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(0)

    try:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        encode_tree(array, capture=True, pool=pool)
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
    finally:
        os.write(finish, b"x")
        os.waitpid(child, 0)
        os.close(wait), os.close(finish)

    assert faults < array.nbytes / 4096 / 4


def test_a_jax_array_on_the_cpu_is_copied_once_and_may_then_be_donated():
    jax = needs.module("jax")
    pool, array = BufferPool(), jax.numpy.ones(4 * MIB, "uint8")

    tracemalloc.start()
    encoded = encode_tree(array, capture=True, pool=pool)
    peak_bytes = tracemalloc.get_traced_memory()[1]  # The pool's memory is not traced.
    tracemalloc.stop()
    jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()

    assert peak_bytes < MIB
    assert (first_bytes(encoded) == 1).all()


def test_the_copy_that_jax_makes_from_an_accelerator_is_not_copied_again(monkeypatch):
    jax = needs.module("jax")
    monkeypatch.setattr(devices, "is_on_accelerator", lambda _: True)
    array = jax.numpy.arange(200, dtype="uint8")

    encoded = encode_tree(array, capture=True, pool=BufferPool())

    assert np.shares_memory(first_bytes(encoded), np.asarray(array))


def test_the_route_of_torch_tensors_from_an_accelerator_keeps_every_bit(monkeypatch):
    torch = needs.module("torch")
    bits = torch.from_numpy(random_array("int16", (4, 6)))
    pairs = bits.view(torch.uint8).view(torch.float4_e2m1fn_x2)
    tree = [bits.view(torch.bfloat16).T, bits[0, 0], bits > 0, pairs, pairs[0, 0], bits[:0]]
    expected = exactly(Encoded(tree).load())
    monkeypatch.setattr(host, "_is_on_cpu", lambda _: False)

    stored = [Encoded(tree), Encoded(tree, capture=True)]
    bits.zero_()

    assert [exactly(each.load()) for each in stored] == [expected] * 2


def test_a_consumer_that_names_no_stream_waits_on_the_default_one():
    streams, producers = [], []

    class Accelerated:
        def __dlpack__(self, *, stream=-1, **request):  # The default is PyTorch's.
            streams.append(stream)
            producers.append(Producer(device_type=2, data=8))
            return producers[-1].__dlpack__()

    tensor = DLPackTensor(Accelerated())
    for request in {}, {"stream": None}, {"stream": 7}, {"stream": -1}:
        DLPackTensor(tensor.__dlpack__(**request))
    del tensor

    assert streams == [None, None, None, 7]
