"""What the training scripts' command lines share."""

import argparse
import contextlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import feedline

# DALI's batches reach TensorFlow's `fit` only through the host, so it prefers the others.
_KERAS_BACKENDS = {"tf": ["tensorflow"], "torch": ["torch"], "jax": ["jax"], "dali": ["torch", "jax", "tensorflow"]}


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="override a config key")


def start_keras(builder: feedline.DatasetBuilder, source: feedline.Pipeline | feedline.Replay) -> Any:
    """Import Keras on the config's backend. Returns the scope that puts a model on the config's device."""
    backend, device = (builder.config["pipeline"][key] for key in ("backend", "device"))
    choices = _KERAS_BACKENDS.get(backend, ["tensorflow", "torch", "jax"])
    if os.environ.get("KERAS_BACKEND") not in choices:
        os.environ["KERAS_BACKEND"] = next(filter(importlib.util.find_spec, choices), choices[0])
    source.as_keras()  # It explains a missing framework or GPU, where Keras would crash or use the CPU.
    import keras

    if device in (None, "auto", "gpu"):
        return contextlib.nullcontext()
    return keras.device("cpu" if device == "cpu:0" else device)  # On torch, Keras takes cpu:0 for another device.


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_folder(folder: Path, *model_files: str) -> None:
    """Before training, so that hours of it are not lost to a bad path."""
    if any((folder / name).exists() for name in model_files or ["model.keras"]):
        raise feedline.ConfigError(f"{folder} already holds a model; give --out another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise feedline.SetupError(f"cannot create {folder}: {error.strerror}. Give --out another folder.") from None
