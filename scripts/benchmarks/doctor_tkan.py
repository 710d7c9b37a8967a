"""A plain Keras script with two layers of the `tkan` package, for `feedline doctor`. `--xla` is the fix by hand."""

import argparse
import importlib
import time

import keras
import numpy as np

BATCH_SIZE = 128
WARM_UP = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xla", action="store_true", help="compile the step with XLA")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()

    tkan = importlib.import_module("tkan")  # It has no type information.
    rng = np.random.default_rng(0)
    x = rng.random((BATCH_SIZE * args.steps, 45, 19), np.float32)
    y = rng.random((len(x), 1), np.float32)
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), tkan.TKAN(100, return_sequences=True), tkan.TKAN(100), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse", jit_compile=args.xla)

    step_ends = []
    timer = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: step_ends.append(time.perf_counter()))
    model.fit(x, y, batch_size=BATCH_SIZE, callbacks=[timer], verbose=0)
    print(f"{1000 * np.diff(step_ends[WARM_UP:]).mean():.2f} ms a step")


if __name__ == "__main__":
    main()
