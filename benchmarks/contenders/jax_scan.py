"""A hand-written JAX loop for the dense workloads: ten epochs in each compiled call."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import COLD_UNITS
from benchmarks.workloads import WORKLOADS


def _initial(workload, random):
    weights, moments, width = [], [], workload.item_shape[0]
    for kind, size in (*workload.layers, ("dense", 1)):
        if kind == "dense":
            weights.append((random.normal(size=(width, size)) / width**0.5, np.zeros(size)))
            width = size
        else:
            weights.append((np.ones(width), np.zeros(width)) if kind == "norm" else ())
        moments += [(np.zeros(width), np.ones(width))] * (kind == "norm")
    return jax.tree.map(lambda each: jnp.asarray(each, jnp.float32), (weights, moments))


def _loss(weights, moments, layers, x, y, key):
    moved = []
    for (kind, size), parameters in zip(layers, weights, strict=False):
        if kind == "dense":
            x = jax.nn.relu(x @ parameters[0] + parameters[1])
        elif kind == "dropout":
            x = jnp.where(jax.random.bernoulli(key, 1 - size, x.shape), x / (1 - size), 0)
        else:
            seen = x.mean(0), x.var(0)
            moved.append(jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, moments[len(moved)], seen))
            x = (x - seen[0]) * jax.lax.rsqrt(seen[1] + 1e-3) * parameters[0] + parameters[1]
    return jnp.mean((x @ weights[-1][0] + weights[-1][1] - y) ** 2), moved


def scan(name):
    workload, random = WORKLOADS[name], np.random.default_rng(0)
    x, y = map(jnp.asarray, workload.data())
    whole = workload.items - workload.items % workload.batch_size

    def step(state, rows):
        weights, moments, mean, variance, count = state
        count += 1
        key = jax.random.fold_in(jax.random.key(0), count)
        gradient = jax.value_and_grad(_loss, has_aux=True)
        (loss, moments), slopes = gradient(weights, moments, workload.layers, x[rows], y[rows], key)
        if workload.optimizer == "sgd":
            weights = jax.tree.map(lambda w, g: w - 0.01 * g, weights, slopes)
        else:
            mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, slopes)
            variance = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, variance, slopes)
            rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
            weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-7), weights, mean, variance)
        return (weights, moments, mean, variance, count), loss

    def epoch(state, order):
        state, losses = jax.lax.scan(step, state, order[:whole].reshape(-1, workload.batch_size))
        state, last = step(state, order[whole:]) if whole < workload.items else (state, 0.0)
        return state, (losses, last)

    run = jax.jit(lambda state, orders: jax.lax.scan(epoch, state, orders))
    weights, moments = _initial(workload, random)
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state = weights, moments, zeros, zeros, jnp.int32(0)

    def train(epochs):
        nonlocal state
        for _ in range(epochs // COLD_UNITS):
            orders = np.stack([random.permutation(workload.items) for _ in range(COLD_UNITS)]).astype(np.int32)
            state, losses = run(state, orders)
        jax.block_until_ready(losses)

    train.multiple = COLD_UNITS
    return train
