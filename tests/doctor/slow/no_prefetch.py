"""A tf.data pipeline that reads from a slow disk between steps. Repaired, it reads during them."""

import sys
import time

import keras
import numpy as np
import tensorflow as tf


def read(number):
    time.sleep(0.025)
    return np.ones((128, 1024), np.float32)


dataset = tf.data.Dataset.range(1000).map(
    lambda n: tf.ensure_shape(tf.numpy_function(read, [n], "float32"), (128, 1024))
)
dataset = dataset.map(lambda x: (x, x))
if "--repaired" in sys.argv:
    dataset = dataset.prefetch(4)
else:
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = options.autotune.enabled = False
    dataset = dataset.with_options(options)

model = keras.Sequential([keras.layers.Dense(width, activation="relu") for width in (2048, 1024)])
model.compile("sgd", "mse")
model.fit(dataset, epochs=100)
