"""Compare shuffled windows from feedline with those of `keras.utils.timeseries_dataset_from_array`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from benchmark_turns import add_turn_options, endless, show, take_turns

import feedline


def keras_windows(values: Any, arguments: argparse.Namespace) -> Any:
    """Inputs and targets as one window, cut in two afterwards: that is quicker than zipping two datasets."""
    length, span = arguments.length, arguments.length + arguments.horizon
    windows = keras.utils.timeseries_dataset_from_array(values, None, span, batch_size=arguments.batch, shuffle=True)
    return windows.map(lambda batch: (batch[:, :length], batch[:, length:])).prefetch(tf.data.AUTOTUNE)


def main(arguments: argparse.Namespace, folder: Path) -> None:
    window = {"length": arguments.length, "horizon": arguments.horizon}
    settings = {"window": window, "batch": {"size": arguments.batch}, "normalize": "corpus"}
    builder = feedline.DatasetBuilder(
        {"dataset": folder, "preprocess": {"source": arguments.table}, "pipeline": settings}
    )
    values = builder.prepare()[0]["values"]
    sides = {
        "Keras": endless(keras_windows(builder.scaler().scale(values), arguments)),
        "feedline, NumPy": endless(builder.pipeline()),
        "feedline, as_tf": endless(builder.pipeline().as_tf(x="inputs", y="targets")),
    }
    rates = {name: np.multiply(each, arguments.batch) for name, each in take_turns(sides, arguments).items()}
    show("windows a second", rates, [("feedline, NumPy", "Keras"), ("feedline, as_tf", "Keras")])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a file with one series, such as ETTh1.csv")
    for option, default in (("--length", 96), ("--horizon", 24), ("--batch", 128)):
        parser.add_argument(option, type=int, default=default, help=f"default: {default}")
    add_turn_options(parser)
    with feedline.plain_errors(), tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
