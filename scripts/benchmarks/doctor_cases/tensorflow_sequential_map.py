"""A tf.function loop over a tf.data pipeline that reads from slow storage, one example after another."""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

WARM_UP = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()

clips = np.random.default_rng(0).standard_normal((16, 128, 64), np.float32)


def read_clip(index: int) -> NDArray[np.float32]:
    # The sleep stands in for a read from a network disk.
    time.sleep(0.012)
    return np.array(clips[index % len(clips)])


def load(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    clip = tf.numpy_function(read_clip, [index], tf.float32)
    return tf.ensure_shape(clip, clips.shape[1:]), index % 10


# By default the reads would wait on the step's own threads, of which there is one for each core.
options = tf.data.Options()
options.threading.private_threadpool_size = 8
parallel_calls = tf.data.AUTOTUNE if args.repaired else None
dataset = tf.data.Dataset.range(4 * 140).with_options(options).shuffle(1000)
dataset = dataset.map(load, num_parallel_calls=parallel_calls)  # cause: input-bound, same fix
dataset = dataset.batch(4, drop_remainder=True)
if args.repaired:
    dataset = dataset.prefetch(tf.data.AUTOTUNE)

hidden = [keras.layers.Dense(512, activation="relu") for _ in range(3)]
model = keras.Sequential(
    [keras.Input(clips.shape[1:]), *hidden, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(10)]
)
optimizer = keras.optimizers.Adam()
loss_function = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function  # type: ignore[untyped-decorator]
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = loss_function(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


step_ends = []
for _ in range(args.epochs):
    for step, (x, y) in enumerate(dataset):
        loss = train_step(x, y)
        if step % 50 == 0:
            print(f"step {step}: loss {float(loss):.3f}")
        step_ends.append(time.perf_counter())

tf.train.Checkpoint(model=model, optimizer=optimizer).save("checkpoint")
print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")
