import numpy as np
import pytest

from tensorloft import DLPackTensor, InvalidInput, Shard
from tensorloft._values.manifests.encode import encode_tree
from tests.client.values.trees import PLAIN_DTYPES, Encoded, exactly, random_array, round_trip
from tests.support import needs

torch = needs.module("torch")

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")

SHARED_DTYPES = [dtype for dtype in PLAIN_DTYPES if hasattr(torch, dtype.name)]


def tensor_of(array):
    carrier = np.dtype(f"i{array.itemsize}") if array.itemsize < 16 else array.dtype
    return torch.from_numpy(array.view(carrier)).view(getattr(torch, array.dtype.name))


@pytest.mark.parametrize("dtype", SHARED_DTYPES, ids=str)
def test_every_dtype_passes_between_torch_and_numpy_on_the_memory_that_was_read(dtype):
    arrays = [random_array(dtype, shape) for shape in [(4, 6), (), (0, 2)]]
    tensors = [tensor_of(array) for array in arrays]
    stored = Encoded([*tensors, tensors[0].T[::2]])

    restored = stored.load(framework="torch")

    assert {tensor.dtype for tensor in restored} == {tensors[0].dtype}
    assert restored[0].data_ptr() == stored.given[0].ctypes.data
    assert exactly(round_trip(restored)) == exactly([*arrays, arrays[0].T[::2]])


def test_packed_fp4_is_pairs_in_torch_and_values_in_numpy():
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    stored = Encoded(pairs)

    values = stored.load()

    assert values.astype(float).tolist() == [[0.5, 1, 6, -6]]
    assert exactly(round_trip(DLPackTensor(pairs))) == exactly(values)
    for back in stored.load(like=pairs), round_trip(values, framework="torch"):
        assert (back.dtype, back.view(torch.uint8).tolist()) == (pairs.dtype, [[0x21, 0xF7]])


def test_shards_of_packed_fp4_are_counted_in_values():
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    stored = Encoded(Shard(pairs, start=(0, 4), shape=(1, 8)))

    part = stored.load(like=Shard(pairs[:, :1], start=(0, 6), shape=(1, 8)))

    assert part.array.view(torch.uint8).tolist() == [[0xF7]]
    with pytest.raises(InvalidInput, match="multiple of 2 along the last axis"):
        encode_tree(Shard(pairs, start=(0, 1), shape=(1, 8)))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackTensor], ids=["plain", "DLPack"])
def test_lazy_conjugates_negations_and_gradients_do_not_change_what_is_saved(wrap):
    z = torch.tensor([1 + 2j])
    tensors = [z.conj(), z.conj().imag, torch.ones(1, requires_grad=True) * 3, z.real.expand(2)]

    restored = round_trip([wrap(tensor) for tensor in tensors])

    assert [array.tolist() for array in restored] == [[1 - 2j], [-2], [3], [1, 1]]


def test_a_state_dict_keeps_its_order_its_tied_names_and_its_module_versions():
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    )
    model[2].weight = model[0].weight
    state = model.state_dict()

    restored = round_trip(state, framework="torch")

    assert (type(restored), list(restored)) == (type(state), list(state))
    assert restored._metadata == state._metadata
    torch.testing.assert_close(restored, state, rtol=0, atol=0)


def test_a_template_gives_back_parameters_and_may_be_on_the_meta_device():
    like = [torch.nn.Parameter(torch.zeros(2)), torch.empty(2, device="meta"), torch.Size([0])]

    parameter, plain, size = round_trip([torch.ones(2), torch.ones(2), torch.Size([5])], like=like)

    assert isinstance(parameter, torch.nn.Parameter)
    assert (parameter.requires_grad, plain.requires_grad) == (True, False)
    assert parameter.tolist() == plain.tolist() == [1, 1]
    assert isinstance(size, torch.Size)


def test_an_optimizer_that_has_not_stepped_is_a_template_for_one_that_has():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    trained, fresh = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    trained.step()

    restored = round_trip(trained.state_dict(), like=fresh.state_dict())

    torch.testing.assert_close(restored["state"], trained.state_dict()["state"], rtol=0, atol=0)


def test_saving_leaves_a_tensor_as_resizable_as_it_was():
    tensors = [torch.ones(2), torch.ones(2, dtype=torch.bfloat16)]

    encode_tree(tensors)

    assert [tensor.resize_(100).numel() for tensor in tensors] == [100, 100]


def freed():
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Shard(torch.eye(2).to_sparse(), (0, 0), (4, 2)), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.nn.UninitializedParameter(), "UninitializedParameter cannot be read"),
        (lambda: torch.nn.Linear(1, 1), "state_dict"),
        (freed, "storage has been freed"),
    ],
)
def test_what_holds_no_plain_values_is_refused_with_its_path(make, cause):
    with pytest.raises(InvalidInput, match=f"at w: .*{cause}"):
        encode_tree({"w": make()})


def test_a_dtype_that_torch_lacks_is_refused_with_its_path():
    with pytest.raises(InvalidInput, match="at w: PyTorch cannot hold this float8_e3m4"):
        round_trip({"w": np.zeros(2, "float8_e3m4")}, framework="torch")


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "bool"])
def test_dlpack_hands_memory_to_torch_and_takes_it_back(name):
    array = random_array(name, (3, 4))[1:, ::2]

    tensor = torch.from_dlpack(DLPackTensor(array))
    again = DLPackTensor(tensor)

    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), array.ctypes.data)
    assert (again.dtype.name, again.strides) == (name, (4, 2))
    assert exactly(round_trip(again)) == exactly(array)


def test_negative_strides_reach_torch_as_a_copy():
    assert torch.from_dlpack(DLPackTensor(np.arange(3)[::-1])).tolist() == [2, 1, 0]


def test_tensors_of_one_dtype_and_shape_each_keep_their_own_values():
    z = torch.tensor([1 + 2j, 3 + 4j, 5 + 6j, 7 + 8j])
    tensors = [z[:2], z[2:], z[::2], z[2:].conj(), z[:1].imag, z[1:2].conj().imag]

    for capture in False, True:
        restored = Encoded(tensors, capture).load()
        assert [each.tolist() for each in restored] == [each.tolist() for each in tensors]
    with pytest.raises(InvalidInput, match=r"at \[1\]: .*freed"):
        encode_tree([torch.ones(2), freed()])
