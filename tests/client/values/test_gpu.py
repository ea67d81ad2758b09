"""What only a GPU can show. With none these skip, in CI too."""

import numpy as np
import pytest

from tensorloft import DLPackTensor
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.tensors.buffers import BufferPool
from tests.client.values.trees import round_trip
from tests.support import needs

BUSY_CYCLES = 200_000_000


@pytest.fixture
def torch():
    torch = needs.module("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA GPU here")
    return torch


@pytest.fixture
def jax():
    jax = needs.module("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU or TPU here")
    return jax


def floats(encoded):
    return [np.frombuffer(next(source.chunks()), np.float32) for source in encoded.sources]


def test_cuda_tensors_are_captured_after_pending_work_in_pinned_memory_that_is_reused(torch):
    pool, addresses = BufferPool(), set()
    tensors = [torch.zeros(1024, 1024, device="cuda"), torch.zeros(64, 32, device="cuda").T]
    for step in 1, 2:
        torch.cuda._sleep(BUSY_CYCLES)
        torch._foreach_add_(tensors, 1)

        encoded = encode_tree(tensors, capture=True, pool=pool)

        assert all((each == step).all() for each in floats(encoded))
        assert torch.from_numpy(floats(encoded)[0]).is_pinned()
        addresses.add(floats(encoded)[0].ctypes.data)
        encoded.release()
    assert len(addresses) == 1


def test_a_cuda_template_puts_the_tensor_back_on_its_device(torch):
    tensor = torch.randn(5, 3, device="cuda").bfloat16()
    assert torch.equal(round_trip(tensor, like=tensor), tensor)


def test_a_dtensor_offloaded_from_a_cuda_mesh_stays_on_the_cpu(torch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        like = distribute_tensor(torch.zeros(4), mesh, [Shard(0)]).cpu()
        restored = round_trip(torch.ones(4), like=like).to_local()
    finally:
        distributed.destroy_process_group()

    assert (restored.device.type, restored.tolist()) == ("cpu", [1] * 4)


def test_dlpack_with_no_stream_waits_for_work_on_another_stream(torch):
    tensor = torch.zeros(1 << 20, device="cuda")
    owner = DLPackTensor(tensor)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(1)
        capsule = owner.__dlpack__()

    assert torch.from_dlpack(capsule).min().item() == 1


def test_a_jax_array_is_held_in_the_one_copy_that_jax_makes_and_may_be_donated(jax):
    array = jax.numpy.ones(1 << 20)

    (held,) = floats(encode_tree(array, capture=True, pool=BufferPool()))

    assert np.shares_memory(held, np.asarray(array))
    jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
    assert (held == 1).all()
