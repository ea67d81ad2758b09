"""What PyTorch saves besides dense tensors."""

import datetime as dt
import warnings
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest

from tensorloft import InvalidInput
from tensorloft._values.structure.torch_objects import TorchParts
from tests.client.values.trees import Encoded, round_trip
from tests.support import needs

torch = needs.module("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DENSE = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, -3], [0, 0, 0, 0], [0, 0, 4, 0]])
SCALES = torch.tensor([0.1, 0.2, 0.3, 0.4])
OBJECTS = {
    "coo": DENSE.bfloat16().to_sparse,
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [1, 2], (3,), check_invariants=True),
    "empty": torch.zeros(2, 3).to_sparse,
    "csr": DENSE.to_sparse_csr,
    "csc": DENSE.to_sparse_csc,
    "bsr": lambda: DENSE.to_sparse_bsr((2, 2)),
    "bsc": lambda: DENSE.to_sparse_bsc((2, 2)),
    "sparse parameter": lambda: torch.nn.Parameter(DENSE.to_sparse()),
    "parameter": lambda: torch.nn.Parameter(DENSE),
    "frozen": lambda: torch.nn.Parameter(DENSE, requires_grad=False),
    "qint8": lambda: torch.quantize_per_tensor(DENSE, 0.1, 3, torch.qint8).t(),
    "qint32": lambda: torch.quantize_per_tensor(DENSE, 0.1, 3, torch.qint32),
    "quint4x2": lambda: torch.quantize_per_tensor(DENSE[:3, :3].clone(), 0.5, 3, torch.quint4x2),
    "per channel": lambda: torch.quantize_per_channel(
        DENSE, SCALES, torch.arange(4), 1, torch.qint8
    ),
    "float zero points": lambda: torch.quantize_per_channel(DENSE, SCALES, SCALES, 0, torch.quint8),
    "nested": lambda: torch.nested.nested_tensor([DENSE[0], DENSE[1, :2]]),
    "jagged": lambda: torch.nested.nested_tensor([DENSE[:1], DENSE[1:]], layout=torch.jagged),
    "bits": lambda: DENSE.clone().view(torch.bits16),
    "uint3": lambda: torch.arange(4, dtype=torch.uint8).view(torch.uint3),
    "storage": DENSE.untyped_storage,
    "typed storage": DENSE.storage,
    "size": lambda: DENSE.shape,
    "generator": lambda: torch.Generator().manual_seed(5),
}


def contents(value):
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if not isinstance(value, torch.Tensor):
        return type(value), list(value)
    if value.is_nested:
        values = [each.tolist() for each in value.unbind()]
    elif value.is_quantized:
        values = value.qscheme(), value.dequantize().tolist()
    elif value.layout is torch.strided:
        values = value.detach().view(torch.uint8).tolist()
    else:
        values = value.to_dense().tolist(), value.is_sparse and value.is_coalesced()
    return type(value), value.dtype, value.layout, value.requires_grad, values


@pytest.mark.parametrize("name", OBJECTS)
def test_it_comes_back_as_it_was(name):
    value = OBJECTS[name]()
    stored = Encoded({"x": value}, capture=True)

    assert contents(stored.load(like={"x": value})["x"]) == contents(value)
    expected = OBJECTS["frozen"]() if name == "parameter" else value
    assert contents(stored.load(framework="torch")["x"]) == contents(expected)
    if name not in ("parameter", "frozen"):
        assert contents(round_trip(stored.load(), framework="torch")["x"]) == contents(value)


def test_a_sparse_template_needs_the_shape_but_not_the_number_of_values():
    stored = Encoded({"x": DENSE.to_sparse()})

    assert torch.equal(
        stored.load(like={"x": torch.eye(4)[:, [0] * 4].to_sparse()})["x"].to_dense(), DENSE
    )
    with pytest.raises(InvalidInput, match=r"at x: .*\(4, 4\) where `like` has .*\(2, 2\)"):
        stored.load(like={"x": torch.eye(2).to_sparse()})


@pytest.mark.parametrize(
    ("name", "part", "wrong"),
    [
        ("coo", "indices", np.full((2, 4), 99)),
        ("csr", "col_indices", np.full(4, -1)),
        ("per channel", "scales", np.ones(1)),
        ("qint8", "values", np.ones(1, np.int8)),
        ("jagged", "offsets", np.array([0, 1, 99])),
    ],
)
def test_parts_that_do_not_fit_are_refused_before_pytorch_uses_them(name, part, wrong):
    parts = round_trip(OBJECTS[name]())
    parts[part] = wrong
    with pytest.raises(InvalidInput, match="at x: the stored parts do not make"):
        round_trip({"x": parts}, framework="torch")


def test_a_generator_of_a_device_that_is_absent_loads_as_its_state():
    parts = TorchParts("torch.Generator", {"state": np.ones(2)}, device="xpu")
    assert round_trip(parts)["state"].tolist() == [1, 1]


def test_a_pushed_file_keeps_all_of_these_and_its_plain_values(loft, tmp_path):
    jnp = needs.module("jax.numpy")
    unreadable = ("generator", "jagged", "storage", "typed storage", "uint3")
    objects = {name: make() for name, make in OBJECTS.items() if name not in unreadable}
    plain = [Path("a"), torch.bfloat16, torch.device("cpu"), torch.__version__, jnp.bfloat16]
    plain += [np.float32, bytearray(b"a"), dt.datetime(2025, 1, 2, tzinfo=dt.UTC), UUID(int=1)]
    plain += [Decimal("0.1"), Fraction(1, 3), range(3), slice(2), frozenset([1]), 1j]
    torch.save({"objects": objects, "plain": plain}, tmp_path / "all.pt")
    allowed = set(torch.serialization.get_safe_globals())

    restored = loft.load(loft.push(tmp_path / "all.pt", "all"), framework="torch")

    assert [(type(each), each) for each in restored["plain"]] == [(type(v), v) for v in plain]
    objects["parameter"] = OBJECTS["frozen"]()  # Only a `like` gives it a gradient.
    assert list(map(contents, restored["objects"].values())) == list(
        map(contents, objects.values())
    )
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_dynamically_quantised_model_gives_the_same_output():
    with warnings.catch_warnings(action="ignore"):
        saved, fresh = (
            torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 2)))
            for _ in range(2)
        )

    fresh.load_state_dict(round_trip(saved.state_dict(), like=fresh.state_dict()))

    assert torch.equal(fresh(DENSE), saved(DENSE))
