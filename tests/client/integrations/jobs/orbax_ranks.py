"""One of two JAX processes that save an array through the manager, and restore it cut otherwise."""

import json
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tensorloft.integrations.orbax import TensorloftCheckpointManager

VALUES = np.arange(8, dtype=np.float32).reshape(2, 4)

if __name__ == "__main__":
    rank, address = int(sys.argv[1]), sys.argv[2]
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rows, columns = (NamedSharding(Mesh(jax.devices(), "x"), P(*x)) for x in ("x", [None, "x"]))
    state = {"w": jax.make_array_from_callback(VALUES.shape, rows, VALUES.__getitem__)}
    target = {"w": jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=columns)}

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with TensorloftCheckpointManager("sweep", "a", options, resume="never") as manager:
        for step in 1, 2:
            manager.save(step, args=ocp.args.StandardSave(state))
        restored = manager.restore(2, args=ocp.args.StandardRestore(target))
    print(json.dumps(restored["w"].addressable_data(0).tolist()))
