"""A GradientTape loop whose step runs eagerly."""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf

WARM_UP = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()

rng = np.random.default_rng(0)
features = rng.standard_normal((256 * 42, 64), np.float32)
labels = rng.integers(10, size=len(features))
dataset = tf.data.Dataset.from_tensor_slices((features, labels)).batch(256).cache().prefetch(tf.data.AUTOTUNE)

hidden = [keras.layers.Dense(384, activation="relu") for _ in range(6)]
model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
optimizer = keras.optimizers.Adam()
loss_function = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = loss_function(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return loss


if args.repaired:
    train_step = tf.function(train_step)

step_ends = []
for epoch in range(args.epochs):
    for x, y in dataset:
        loss = train_step(x, y)  # cause: not-compiled, same fix
        step_ends.append(time.perf_counter())
    print(f"epoch {epoch}: loss {float(loss):.3f}")

model.save_weights("model.weights.h5")
print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")
