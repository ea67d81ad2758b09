"""One of two JAX processes, of two devices each, that save an array and read their own boxes."""

import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorloft

VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)

if __name__ == "__main__":
    rank, address = int(sys.argv[1]), sys.argv[2]
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), ("x",))
    state = [
        jax.make_array_from_callback(VALUES.shape, NamedSharding(mesh, spec), VALUES.__getitem__)
        for spec in (P("x"), P())
    ]

    with tensorloft.connect() as loft:
        version = loft.save("spread", state, rank=rank, world_size=2, save_id="first")
        restored = loft.load(version, like=[NamedSharding(mesh, P(None, "x"))] * 2)

    held = [np.hstack([shard.data for shard in array.addressable_shards]) for array in restored]
    print(json.dumps([each.tolist() for each in held]))
