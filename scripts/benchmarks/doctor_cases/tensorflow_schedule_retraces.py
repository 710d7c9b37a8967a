"""A tf.function step that gets its learning rate as a Python number, and so is traced for each new rate."""

import argparse
import itertools
import math
import time

import numpy as np
import tensorflow as tf

WARM_UP = 10
BATCH_SIZE = 512


class Regressor(tf.Module):  # type: ignore[misc]
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.kernels = [
            tf.Variable(tf.random.normal((rows, columns), stddev=rows**-0.5))
            for rows, columns in itertools.pairwise(sizes)
        ]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for kernel in self.kernels[:-1]:
            x = tf.nn.relu(x @ kernel)
        return x @ self.kernels[-1]


@tf.function  # type: ignore[untyped-decorator]
def train_step(model: Regressor, x: tf.Tensor, y: tf.Tensor, rate: float | tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.kernels), 1.0)
    for kernel, gradient in zip(model.kernels, gradients, strict=True):
        kernel.assign_sub(rate * gradient)
    return loss


def cosine_rate(step: int, steps: int) -> float:
    return 0.01 * (1 + math.cos(math.pi * step / steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=55)
    parser.add_argument("--repaired", action="store_true")
    args = parser.parse_args()

    features = tf.random.normal((BATCH_SIZE * 16, 64))
    dataset = tf.data.Dataset.from_tensor_slices((features, tf.sin(features[:, :1])))
    dataset = dataset.batch(BATCH_SIZE).cache().repeat().prefetch(2)
    model = Regressor([64, 640, 640, 1])

    step_ends = []
    for step, (x, y) in enumerate(dataset.take(args.steps)):
        rate = cosine_rate(step, args.steps)
        if args.repaired:
            rate = tf.constant(rate)
        loss = train_step(model, x, y, rate)  # cause: recompiles, same fix
        if step % 20 == 0:
            print(f"step {step}: loss {float(loss):.3f}")
        step_ends.append(time.perf_counter())

    tf.train.Checkpoint(model=model).save("./regressor")
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
