"""A jitted JAX step over batches of point clouds packed end to end, so that nearly every batch has a new shape."""

import argparse
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

WARM_UP = 10
CLOUDS = 8
MAX_POINTS = 256
WIDTH = 512
Params = dict[str, jax.Array]


class Batch(NamedTuple):
    points: NDArray[np.float32]
    heights: NDArray[np.float32]


def pack(clouds: list[NDArray[np.float32]], *, pad: bool) -> Batch:
    rows = np.concatenate(clouds)
    if pad:
        # The model has no biases, so rows of zeros add nothing to the loss.
        rows = np.pad(rows, ((0, CLOUDS * MAX_POINTS - len(rows)), (0, 0)))
    return Batch(rows[:, :-1].copy(), rows[:, -1:].copy())


def loss_function(params: Params, batch: Batch) -> jax.Array:
    hidden = jnp.tanh(jnp.tanh(batch.points @ params["input"]) @ params["hidden"])
    return jnp.sum((hidden @ params["output"] - batch.heights) ** 2) / CLOUDS


@jax.jit  # type: ignore[untyped-decorator]
def update(params: Params, batch: Batch) -> tuple[Params, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_function)(params, batch)
    return {name: value - 1e-5 * gradients[name] for name, value in params.items()}, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=45)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    sizes = rng.integers(MAX_POINTS // 2, MAX_POINTS + 1, (args.steps, CLOUDS))
    batches = [pack([rng.standard_normal((size, 7), np.float32) for size in row], pad=args.repaired) for row in sizes]
    shapes = {"input": (6, WIDTH), "hidden": (WIDTH, WIDTH), "output": (WIDTH, 1)}
    params = {name: jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32) for name, shape in shapes.items()}

    losses = []
    step_ends = []
    for batch in batches:
        params, loss = update(params, batch)  # cause: recompiles
        losses.append(float(loss))
        step_ends.append(time.perf_counter())
    print(f"loss {np.mean(losses[-10:]):.3f}")

    jnp.savez("params.npz", **params)
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
