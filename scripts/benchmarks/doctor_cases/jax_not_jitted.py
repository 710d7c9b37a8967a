"""A JAX loop over a plain generator, whose step is not compiled."""

import argparse
import itertools
import pickle
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

WARM_UP = 10
BATCH_SIZE = 256
Params = list[dict[str, jax.Array]]


def init(sizes: list[int], rng: np.random.Generator) -> Params:
    return [
        {"w": jnp.asarray(rng.normal(0, rows**-0.5, (rows, columns)), jnp.float32), "b": jnp.zeros(columns)}
        for rows, columns in itertools.pairwise(sizes)
    ]


def loss_function(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.gelu(x @ layer["w"] + layer["b"])
    return jnp.mean((x @ params[-1]["w"] + params[-1]["b"] - y) ** 2)


def train_step(params: Params, x: jax.Array, y: jax.Array) -> tuple[Params, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_function)(params, x, y)
    return jax.tree.map(lambda value, gradient: value - 0.01 * gradient, params, gradients), loss


def batches(features: jax.Array, targets: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
    for start in range(0, len(features), BATCH_SIZE):
        yield features[start : start + BATCH_SIZE], targets[start : start + BATCH_SIZE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    features = rng.standard_normal((BATCH_SIZE * 42, 64), np.float32)
    targets = np.sin(features[:, :1])
    params = init([64, *[320] * 10, 1], rng)
    update = jax.jit(train_step) if args.repaired else train_step

    step_ends = []
    for epoch in range(args.epochs):
        losses = []
        for x, y in batches(features, targets):
            params, loss = update(params, x, y)  # cause: not-compiled, same fix
            losses.append(float(loss))
            step_ends.append(time.perf_counter())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    with open("params.pkl", "wb") as file:
        pickle.dump(jax.device_get(params), file)
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
