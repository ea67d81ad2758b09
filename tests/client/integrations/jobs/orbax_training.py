"""A Flax loop, of a linen and an NNX model, that is killed at a step or runs to its end."""

import json
import os
import signal
import sys

import jax
import optax
import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training.train_state import TrainState

from tensorloft.integrations.orbax import TensorloftCheckpointManager


@jax.jit
def linen_step(state, key):
    key, used = jax.random.split(key)
    batch = jax.random.normal(used, (4, 3))
    loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, batch) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads), key, loss


@nnx.jit
def nnx_step(model, optimizer):
    batch = jax.numpy.ones((4, 3))
    optimizer.update(model, nnx.grad(lambda model: (model(batch) ** 2).mean())(model))


def train(name, killed_at=None):
    dense, key, rngs = linen.Dense(2), jax.random.key(0), nnx.Rngs(0)
    params = dense.init(key, jax.numpy.ones((1, 3)))
    state = TrainState.create(apply_fn=dense.apply, params=params, tx=optax.adam(0.1))
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    parts = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def items(kind):
        return ocp.args.Composite(linen=kind((state, key)), nnx=kind(nnx.state(parts)))

    options = ocp.CheckpointManagerOptions(save_interval_steps=3, max_to_keep=2)
    with TensorloftCheckpointManager("sweep", name, options) as manager:
        if done := manager.latest_step():
            restored = manager.restore(done, args=items(ocp.args.StandardRestore))
            state, key = restored.linen
            nnx.update(parts, restored.nnx)
        for step in range((done or 0) + 1, 10):
            state, key, loss = linen_step(state, key)
            nnx_step(*parts)
            manager.trial.log({"loss": loss}, step=step)
            manager.save(step, args=items(ocp.args.StandardSave))
            if step == killed_at:
                manager.wait_until_finished()
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    os.environ["TENSORLOFT_SPOOL"] = f"{sys.argv[1]}/lost"
    if not (child := os.fork()):
        train("killed", killed_at=5)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.environ["TENSORLOFT_SPOOL"] = f"{sys.argv[1]}/empty"
    train("killed")
    train("whole")
    print(json.dumps(status))
