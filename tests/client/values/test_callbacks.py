import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tensorloft import HostCallback, InvalidInput
from tensorloft._values.manifests.encode import encode_tree
from tests.client.values.trees import Encoded, round_trip


class Tripwire:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_callback_is_inert_and_unread_until_it_is_trusted(tmp_path):
    tripwire = Tripwire(tmp_path / "ran")
    stored = Encoded({"f": HostCallback(lambda: tripwire.close())})

    callback = stored.load()["f"]

    with pytest.raises(InvalidInput, match="trust_callbacks=True"):
        callback()
    with pytest.raises(InvalidInput, match="must be True or False"):
        stored.load(trust_callbacks="false")
    assert callback.is_inert
    assert encode_tree({"f": callback}).manifest == stored.manifest
    assert not tripwire.path.exists()
    stored.load(trust_callbacks=True)["f"]()
    assert tripwire.path.exists()


def test_a_trusted_callback_works_alone_and_under_pure_callback():
    scale = np.float32(3)
    callback = round_trip(HostCallback(lambda x, by=1: x * scale * by), trust_callbacks=True)

    compiled = jax.jit(lambda x: jax.pure_callback(callback, jax.ShapeDtypeStruct((2,), "f4"), x))

    assert callback(2, by=2) == 12
    assert compiled(jnp.arange(2.0)).tolist() == [0, 3]


def test_the_stored_bytes_are_a_pickle_of_the_function_alone():
    message = encode_tree(HostCallback(lambda step: 1 / step)).manifest.leaves[0].callback

    assert message.DESCRIPTOR.full_name == "jax.PyHostCallbackProto"
    assert pickle.loads(message.callable)(4) == 0.25


def test_a_callback_that_cannot_be_pickled_or_unpickled_gives_its_path():
    lock = threading.Lock()
    stored = Encoded({"f": HostCallback(abs)})
    stored.manifest.leaves[0].callback.callable = b"cno_such_module\nf\n."

    with pytest.raises(InvalidInput, match="at f: the callback cannot be pickled"):
        encode_tree({"f": HostCallback(lambda: lock)})
    with pytest.raises(InvalidInput, match=r"at f: .*cannot be unpickled.*no_such_module"):
        stored.load(trust_callbacks=True)
    with pytest.raises(InvalidInput, match="needs a function"):
        HostCallback(3)
