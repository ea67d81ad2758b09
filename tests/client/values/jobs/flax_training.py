"""Trains with Flax. With no arguments it saves half way; given lanes, it resumes over each."""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training import train_state

import tensorloft

HALF, STEPS = 6, 14


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Dense(8, param_dtype=jnp.bfloat16)(x))
        return linen.Dense(4)(linen.Dropout(0.2, deterministic=False)(x))


class State(train_state.TrainState):
    key: jax.Array


MODEL = Model()
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.05, STEPS))
)


@jax.jit
def new_state(seed):
    key = jax.random.key(seed)
    params = MODEL.init(key, jnp.zeros((1, 4)))
    return State.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER, key=key)


@functools.partial(jax.jit, donate_argnums=0)
def step(state):
    key, batch_key, dropout_key = jax.random.split(state.key, 3)
    x = jax.random.normal(batch_key, (16, 4))

    def loss_of(params):
        return jnp.mean(
            (state.apply_fn(params, x, rngs={"dropout": dropout_key}) - jnp.sin(x)) ** 2
        )

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads, key=key), loss


def train(state, steps):
    losses = []
    for _ in range(steps):
        state, loss = step(state)
        losses.append(float(loss).hex())
    return state, losses


def never_stopping():
    state, _ = train(new_state(0), HALF)
    with tensorloft.connect() as loft:
        saved = loft.save_async("run", state, step=HALF)
        losses = train(state, STEPS - HALF)[1]  # This donates the arrays that are being saved.
        saved.result()
    return losses


def resumed(lane, with_template):
    with tensorloft.connect(lane=lane) as loft:
        if with_template:
            state = loft.load("run", like=new_state(1))
        else:
            state = new_state(1).replace(**vars(loft.load("run", framework="jax")))
    return train(state, STEPS - HALF)[1]


if __name__ == "__main__":
    runs = [resumed(lane, like) for lane in sys.argv[1:] for like in (False, True)]
    print(json.dumps(runs or never_stopping()))
