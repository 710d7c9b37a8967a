"""Calls predict on one example after another. Repaired, it is called once."""

import sys

import keras
import numpy as np

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256, activation="relu"), keras.layers.Dense(6)])
states = np.random.default_rng(0).random((10_000, 64), np.float32)
for examples in [states] if "--repaired" in sys.argv else states[:, None]:
    values = model.predict(examples)
