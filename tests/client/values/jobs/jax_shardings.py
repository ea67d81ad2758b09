"""Saves arrays that are sharded over eight devices, and reads them cut in other ways."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorloft
from tests.client.values.trees import Encoded, exactly, random_array

MESH = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
SPECS = [P(), P("x"), P(None, "y"), P("y", "x"), P(("x", "y"))]
VALUES = random_array("bfloat16", (8, 12))


def on(spec):
    return NamedSharding(MESH, spec)


def check_every_cut_reads_every_other(loft):
    loft.save("cuts", [jax.device_put(VALUES, on(spec)) for spec in SPECS])
    assert exactly(loft.load("cuts")) == exactly([VALUES] * len(SPECS))
    for spec in SPECS:
        described = jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=on(spec))
        for example in on(spec), described, jax.device_put(np.zeros_like(VALUES), on(spec)):
            for array in loft.load("cuts", like=[example] * len(SPECS)):
                assert array.sharding == on(spec)
                for shard in array.addressable_shards:
                    assert exactly(np.asarray(shard.data)) == exactly(VALUES[shard.index])


def check_keys_and_odd_arrays_keep_their_shardings(loft):
    tree = {
        "keys": jax.device_put(jax.random.split(jax.random.key(0), 8), on(P("y"))),
        "scalar": jax.device_put(2.0, on(P())),
        "empty": jax.device_put(jnp.zeros((0, 4)), on(P(None, "y"))),
        "int4": jax.device_put(random_array("int4", (4, 3)), on(P("x"))),
        "on device 3": jax.device_put(jnp.ones(2), jax.devices()[3]),
        "free": jnp.ones(2),
    }
    loft.save("odd", tree)
    for name, array in loft.load("odd", like=tree).items():
        saved = tree[name]
        assert (jax.typeof(array), array.committed) == (jax.typeof(saved), saved.committed), name
        assert array.sharding.is_equivalent_to(saved.sharding, saved.ndim), name
        assert (array == saved).all(), name


def check_a_template_from_eval_shape_follows_the_current_mesh(loft):
    def state():
        return jnp.full((8, 4), 2.0, out_sharding=P("x")), jnp.arange(8, out_sharding=P("x"))

    with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))):
        loft.save("explicit", state())
        restored = loft.load("explicit", like=jax.eval_shape(state))
        assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, state())
        assert exactly(jax.device_get(restored)) == exactly(jax.device_get(state()))


def refusal_of_an_uneven_cut(loft):
    try:
        loft.load("cuts", path=0, like=on(P(None, ("x", "y"))))
    except tensorloft.InvalidInput as error:
        return str(error)


if __name__ == "__main__":
    with tensorloft.connect() as loft:
        check_every_cut_reads_every_other(loft)
        check_keys_and_odd_arrays_keep_their_shardings(loft)
        check_a_template_from_eval_shape_follows_the_current_mesh(loft)
        refusal = refusal_of_an_uneven_cut(loft)
    halves = Encoded(jax.device_put(VALUES, on(P("x"))))
    halves.load(like=on(P(None, "y")))
    pieces = [(piece.start[:], piece.shape[:]) for piece in halves.manifest.leaves[0].tensor.pieces]
    print(
        json.dumps({"refusal": refusal, "pieces": pieces, "read": [box for _, box in halves.asked]})
    )
