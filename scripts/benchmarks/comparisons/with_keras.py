"""Keras's `timeseries_dataset_from_array`, on a scaled array in memory."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comparisons.definitions import Variants
from comparisons.inputs import HORIZON, WINDOW, WINDOWS, Inputs


def windows(inputs: Inputs) -> Variants:
    """Inputs and targets are one window, cut in two afterwards: that is faster than zipping two datasets."""
    table = np.load(inputs.table())
    scaled = (table - table.mean(axis=0)) / table.std(axis=0)

    def start() -> Any:
        whole = keras.utils.timeseries_dataset_from_array(
            scaled, None, WINDOW + HORIZON, batch_size=WINDOWS, shuffle=True
        )
        return whole.map(lambda batch: (batch[:, :WINDOW], batch[:, WINDOW:])).repeat().prefetch(tf.data.AUTOTUNE)

    return {"one window, cut in two": start}
