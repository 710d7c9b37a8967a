"""A jitted JAX loop with periodic evaluation, whose generator sums the sampling weights again for every example."""

import argparse
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

WARM_UP = 10
BATCH_SIZE = 32
FRAMES = 48
Floats = NDArray[np.float32]


class State(NamedTuple):
    kernels: list[jax.Array]
    velocities: list[jax.Array]


def windows(recording: Floats, *, sum_once: bool) -> Iterator[Floats]:
    """Draws loud parts of the recording more often than quiet ones."""
    rng = np.random.default_rng(1)
    weights = np.abs(recording[:-FRAMES]).mean(1, np.float64)
    weights /= weights.sum()
    cumulative = weights.cumsum()
    while True:
        if sum_once:
            starts = cumulative.searchsorted(rng.random(BATCH_SIZE) * cumulative[-1]).tolist()
        else:
            starts = [rng.choice(len(weights), p=weights) for _ in range(BATCH_SIZE)]  # cause: input-bound
        yield np.stack([recording[start : start + FRAMES] for start in starts])


def loss_function(kernels: list[jax.Array], frames: jax.Array) -> jax.Array:
    x = frames[:, :-1].reshape(-1, frames.shape[-1])
    for kernel in kernels[:-1]:
        x = jax.nn.relu(x @ kernel)
    return jnp.mean((x @ kernels[-1] - frames[:, 1:].reshape(len(x), -1)) ** 2)


def momentum_step(state: State, frames: jax.Array) -> State:
    gradients = jax.grad(loss_function)(state.kernels, frames)
    velocities = jax.tree.map(lambda velocity, gradient: 0.9 * velocity + gradient, state.velocities, gradients)
    return State(jax.tree.map(lambda kernel, velocity: kernel - 0.01 * velocity, state.kernels, velocities), velocities)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    recording = rng.standard_normal((160_000, 8), np.float32)
    held_out = rng.standard_normal((BATCH_SIZE, FRAMES, 8), np.float32)
    shapes = itertools.pairwise([8, 448, 448, 448, 8])
    kernels = [jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32) for shape in shapes]
    state = State(kernels, jax.tree.map(jnp.zeros_like, kernels))
    train_step = jax.jit(momentum_step, donate_argnums=0)
    evaluate = jax.jit(loss_function)

    step_ends = []
    for step, frames in zip(range(args.steps), windows(recording, sum_once=args.repaired), strict=False):
        state = jax.block_until_ready(train_step(state, frames))
        if step % 25 == 0:
            print(f"step {step}: held-out loss {evaluate(state.kernels, held_out):.3f}")
        step_ends.append(time.perf_counter())

    jnp.savez("kernels.npz", *state.kernels)
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
