import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

from tensorloft import DLPackTensor, InvalidInput
from tensorloft._values.tensors import dlpack_abi as abi
from tensorloft._values.tensors.memory import aligned_copy
from tests.client.values.trees import exactly, random_array, round_trip

new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Producer:
    """A C library's tensor over the bytes 0, 1, 2..., which counts the calls of its deleter."""

    def __init__(self, shape=(2, 3), dtype=(1, 8, 1), *, strides=None, versioned=True, **fields):
        self.deleted = 0
        self.data = np.arange(64, dtype=np.uint8)
        self._deleter = abi.Deleter(lambda _: setattr(self, "deleted", self.deleted + 1))
        self._name = abi.VERSIONED if versioned else abi.LEGACY
        self.managed = abi.DLManagedTensorVersioned(1, 2) if versioned else abi.DLManagedTensor()
        self.managed.deleter = ctypes.cast(self._deleter, ctypes.c_void_p)
        axes = ctypes.c_int64 * len(shape)
        self.managed.tensor = abi.DLTensor(
            self.data.ctypes.data,
            1,
            0,
            len(shape),
            *dtype,
            axes(*shape),
            strides and axes(*strides),
        )
        for name, value in fields.items():
            setattr(
                self.managed if hasattr(self.managed, name) else self.managed.tensor, name, value
            )

    def __dlpack__(self):
        return new_capsule(ctypes.addressof(self.managed), self._name, None)


class Capsule:
    """Offers a raw capsule to a consumer that wants a producer."""

    def __init__(self, capsule):
        self.__dlpack__ = lambda **_: capsule


def test_the_structures_have_the_sizes_of_the_c_header():
    layouts = abi.DLTensor, abi.DLManagedTensor, abi.DLManagedTensorVersioned

    assert list(map(ctypes.sizeof, layouts)) == [48, 64, 80]


def test_a_tensor_shows_all_that_its_producer_said():
    producer = Producer((2, 3), (17, 4, 1), strides=(1, 2), byte_offset=5, flags=7)

    tensor = DLPackTensor(producer)

    assert (tensor.version, tensor.device, tensor.__dlpack_device__()) == ((1, 2), (1, 0), (1, 0))
    assert (tensor.dtype, tensor.dtype.name) == ((17, 4, 1), "float4_e2m1fn")
    assert (tensor.ndim, tensor.shape, tensor.strides) == (2, (2, 3), (1, 2))
    assert (tensor.data_ptr, tensor.byte_offset, tensor.flags) == (producer.data.ctypes.data, 5, 7)


@pytest.mark.parametrize("flags", [0, 1, 2, 4])
def test_each_flag_has_its_own_property(flags):
    producer = Producer(flags=flags)
    tensor = DLPackTensor(producer)

    assert tensor.is_read_only + 2 * tensor.is_copied + 4 * tensor.is_subbyte_type_padded == flags


def test_a_legacy_tensor_has_no_version_or_flags_and_null_strides_mean_c_order():
    producer = Producer((2, 3, 4), versioned=False)
    tensor = DLPackTensor(producer)

    assert (tensor.version, tensor.flags, tensor.strides) == (None, 0, (12, 4, 1))


@pytest.mark.parametrize("versioned", [True, False])
def test_the_deleter_runs_once_after_the_last_user_has_gone(versioned):
    producer = Producer(versioned=versioned, byte_offset=1)
    tensor = DLPackTensor(producer)
    users = [tensor, np.from_dlpack(tensor), tensor.__dlpack__(), DLPackTensor(tensor)]
    users.append(DLPackTensor(tensor.__dlpack__(max_version=(1, 0))))
    del tensor

    assert users[1].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert np.shares_memory(users[1], producer.data)
    while users:
        assert producer.deleted == 0
        del users[0]
    gc.collect()
    assert producer.deleted == 1


@pytest.mark.parametrize("consumed", [True, False])
def test_giving_up_ownership_passes_the_deleter_on(consumed):
    producer = Producer()
    tensor = DLPackTensor(producer.__dlpack__())

    holder = tensor.into_capsule()
    assert abi.capsule_name(holder) == b"dltensor_versioned"
    if consumed:
        holder = np.from_dlpack(Capsule(holder))

    with pytest.raises(InvalidInput, match="no longer holds a tensor"):
        tensor.__dlpack__()
    assert producer.deleted == 0
    del holder
    assert producer.deleted == 1


def test_a_capsule_is_taken_only_once():
    array = np.arange(3)
    alive, capsule = weakref.ref(array), array.__dlpack__()
    tensor = DLPackTensor(capsule)

    with pytest.raises(InvalidInput, match="has been consumed"):
        DLPackTensor(capsule)
    del array, capsule
    assert np.from_dlpack(tensor).tolist() == [0, 1, 2]
    del tensor
    assert alive() is None


def test_a_consumer_that_refuses_the_tensor_neither_leaks_it_nor_loses_its_error():
    producer = Producer(dtype=(4, 16, 1))

    with pytest.raises((BufferError, RuntimeError), match="Unsupported dtype"):
        np.from_dlpack(DLPackTensor(producer))
    with pytest.raises(ZeroDivisionError):
        print(DLPackTensor(producer).into_capsule(), 1 / 0)

    assert producer.deleted == 2


def test_a_tensor_may_be_freed_on_another_thread_or_left_until_exit():
    producer = Producer()
    thread = threading.Thread(target=[np.from_dlpack(DLPackTensor(producer))].clear)
    thread.start()
    thread.join()
    script = (
        "import numpy as np, tensorloft; t = tensorloft.DLPackTensor(np.ones(3).__dlpack__());"
        "kept = np.from_dlpack(t), t.__dlpack__()"
    )

    finished = subprocess.run([sys.executable, "-c", script], capture_output=True)

    assert producer.deleted == 1
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"major": 2}, "DLPack 2.2 is not supported"),
        ({"ndim": -1}, "-1 axes"),
        ({"ndim": 1000}, "axes of a tensor"),
        ({"shape": (-1,)}, "negative extent"),
        ({"data": None}, "no data"),
        ({"dtype": (1, 0, 1)}, "no bits"),
    ],
)
def test_a_malformed_tensor_is_refused_and_still_deleted(fields, cause):
    producer = Producer(**fields)

    with pytest.raises(InvalidInput, match=cause) as refusal:
        DLPackTensor(producer)

    assert (producer.deleted, refusal.type.__module__) == (1, "tensorloft")


@pytest.mark.parametrize("source", [None, [1], new_capsule(1, None, None), np.array(["a"])])
def test_what_is_no_tensor_is_refused(source):
    with pytest.raises(InvalidInput, match=r"DLPack|dtype <U1"):
        DLPackTensor(source)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e3m4", "bool"])
def test_jax_takes_and_gives_memory_with_no_copy(name):
    array = aligned_copy(random_array(name, (8, 8))).view(name).reshape(8, 8)

    taken = jnp.from_dlpack(DLPackTensor(array))
    given = DLPackTensor(taken)

    assert taken.unsafe_buffer_pointer() == given.data_ptr + given.byte_offset == array.ctypes.data
    assert exactly(round_trip(given)) == exactly(array)


def test_read_only_memory_stays_read_only_or_is_copied():
    array = np.frombuffer(b"abcd", np.uint8)
    tensor = DLPackTensor(array)

    shared, legacy = np.from_dlpack(tensor), DLPackTensor(tensor.__dlpack__())

    assert np.shares_memory(shared, array)
    assert not shared.flags.writeable
    assert legacy.data_ptr != array.ctypes.data
    assert jnp.from_dlpack(tensor).tolist() == list(b"abcd")
    with pytest.raises(BufferError, match="has to be copied"):
        tensor.__dlpack__(copy=False)


def test_negative_strides_are_handed_on_as_a_copy():
    tensor = DLPackTensor(np.arange(4)[::-1])

    copy = DLPackTensor(tensor.__dlpack__(max_version=(1, 0)))

    assert (tensor.strides, copy.strides, copy.is_copied) == ((-1,), (1,), True)
    assert np.from_dlpack(copy).tolist() == [3, 2, 1, 0]
    with pytest.raises(BufferError, match="has to be copied"):
        np.from_dlpack(tensor, copy=False)


def test_a_copy_that_is_asked_for_shares_nothing():
    array = np.arange(4)

    copy = np.from_dlpack(DLPackTensor(array), copy=True)

    assert copy.tolist() == [0, 1, 2, 3]
    assert not np.shares_memory(copy, array)


def test_padded_values_cannot_pass_for_packed_ones_in_a_legacy_capsule():
    array = random_array("float4_e2m1fn", (3,))

    assert exactly(round_trip(DLPackTensor(array))) == exactly(array)
    with pytest.raises(BufferError, match="padded float4_e2m1fn"):
        DLPackTensor(array).__dlpack__()


@pytest.mark.parametrize(
    ("description", "dtype", "values"),
    [
        ({"shape": (2, 2), "strides": (-1, 4), "byte_offset": 1}, "uint8", [[1, 5], [0, 4]]),
        ({"shape": (), "dtype": (0, 16, 1), "versioned": False}, "int16", 256),
        ({"shape": (0, 2), "data": None}, "uint8", []),
        ({"shape": (2,), "dtype": (1, 8, 2)}, "uint8", [[0, 1], [2, 3]]),
        ({"shape": (3,), "dtype": (1, 4, 1), "byte_offset": 33}, "uint4", [1, 2, 2]),
        ({"shape": (1, 2), "dtype": (1, 4, 2), "byte_offset": 33}, "uint4", [[1, 2, 2, 2]]),
        ({"shape": (3,), "dtype": (1, 4, 1), "flags": 4}, "uint4", [0, 1, 2]),
        ({"shape": (2, 0), "dtype": (1, 4, 1)}, "uint4", [[], []]),
    ],
)
def test_any_producer_can_be_saved(description, dtype, values):
    producer = Producer(**description)

    restored = round_trip(producer)

    assert (restored.dtype.name, restored.tolist(), producer.deleted) == (dtype, values, 1)


def test_jaxs_packed_fp4_is_saved_packed():
    values = random_array("float4_e2m1fn", (3, 4))

    assert exactly(round_trip(DLPackTensor(jnp.asarray(values)))) == exactly(values)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"dtype": (3, 64, 1)}, r"unknown DLPack dtype \(code 3, 64 bits\)"),
        ({"dtype": (1, 4, 1), "strides": (1, 2)}, "not in C order"),
        ({"device_type": 2}, "cannot copy its tensor to the CPU"),
    ],
)
def test_a_producer_that_cannot_be_read_is_refused_with_its_path(description, cause):
    producer = Producer(**description)

    with pytest.raises(InvalidInput, match=f"at w: .*{cause}"):
        round_trip({"w": producer})


def test_a_producer_on_an_accelerator_is_asked_for_a_copy_on_the_host():
    on_device = Producer(device_type=2, data=8)

    class Accelerated:
        def __dlpack__(self, *, dl_device=None, **request):
            if dl_device == (1, 0):
                return np.arange(3).__dlpack__(**request)
            return on_device.__dlpack__()

    assert round_trip(Accelerated()).tolist() == [0, 1, 2]
    assert round_trip(DLPackTensor(Accelerated())).tolist() == [0, 1, 2]
    assert DLPackTensor(DLPackTensor(Accelerated()).into_capsule()).device == (2, 0)
