"""A `while` loop that trains a recurrent model with a GradientTape written inline, so that nothing is compiled."""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf

WARM_UP = 10
BATCH_SIZE = 128
HOURS = 7

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()

readings = np.random.default_rng(0).standard_normal((BATCH_SIZE * 8, HOURS + 1, 8), np.float32)
dataset = tf.data.Dataset.from_tensor_slices((readings[:, :-1], readings[:, -1]))
batches = iter(dataset.batch(BATCH_SIZE).cache().repeat().prefetch(2))

model = keras.Sequential([keras.Input((HOURS, 8)), keras.layers.GRU(224, unroll=True), keras.layers.Dense(8)])
optimizer = keras.optimizers.RMSprop(keras.optimizers.schedules.ExponentialDecay(1e-3, 100, 0.9))
huber = keras.losses.Huber()


@tf.function  # type: ignore[untyped-decorator]
def compiled_step(past: tf.Tensor, future: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = huber(future, model(past, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


step_ends: list[float] = []
while len(step_ends) < args.steps:
    past, future = next(batches)
    if args.repaired:
        loss = compiled_step(past, future)
    else:
        with tf.GradientTape() as tape:
            loss = huber(future, model(past, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)  # cause: not-compiled
        optimizer.apply(gradients, model.trainable_weights)
    step_ends.append(time.perf_counter())
    if len(step_ends) % 25 == 0:
        print(f"step {len(step_ends)}: loss {float(loss):.3f}")

model.save("forecaster.keras")
print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")
