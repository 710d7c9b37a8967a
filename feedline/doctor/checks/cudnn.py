"""`no-cudnn`: a recurrent layer has settings, or gets a mask, that rule out the fused cuDNN kernel."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.doctor.findings import CheckResults
from feedline.doctor.measurements import Measurements
from feedline.doctor.tensors import leaves, to_numpy

_REQUIRED = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0,
    "unroll": False,
    "use_bias": True,
    "reset_after": True,
}


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    from keras import layers

    problems: list[tuple[str, str]] = []
    for layer in workload.layers(layers.RNN):
        if isinstance(layer, layers.LSTM | layers.GRU):
            problems += [(f"{layer.name!r} has {wrong}", f"set {right}") for wrong, right in _wrong_settings(layer)]
            if workload.on_gpu and workload.backend == "jax" and isinstance(layer, layers.GRU):
                problems.append((f"{layer.name!r} is a GRU on JAX", "use an LSTM, or Keras on torch or TensorFlow"))
        elif type(layer.cell) in (layers.LSTMCell, layers.GRUCell):
            name = type(layer.cell).__name__.removesuffix("Cell")
            problems.append((f"{layer.name!r} is RNN({name}Cell)", f"use keras.layers.{name}"))
    fused = workload.layers(layers.LSTM | layers.GRU)
    try:
        for layer, _, mask in workload.calls(fused, measured.cached[0]) if fused else ():
            if problem := _mask_problem(leaves(mask)[0], workload.backend):
                problems.append((f"{layer.name!r} gets {problem[0]}", problem[1]))
    except Exception:
        if not problems:  # Otherwise the wrong settings are worth reporting without the masks.
            raise
    if problems:
        causes, fixes = (list(dict.fromkeys(column)) for column in zip(*problems, strict=True))
        cpu_note = " That costs nothing on this CPU, but several times the layer's time on a GPU."
        fix = "; ".join(fixes)
        evidence = f"The fused cuDNN kernel cannot run: {'; '.join(causes)}.{'' if workload.on_gpu else cpu_note}"
        yield measured.step.seconds if workload.on_gpu else 0.0, evidence, f"{fix[0].upper()}{fix[1:]}."


def _wrong_settings(layer: Any) -> Iterator[tuple[str, str]]:
    for name, needed in _REQUIRED.items():
        value = getattr(layer, name, needed)
        value = getattr(value, "__name__", value)
        if value != needed:
            yield f"{name}={value!r}", f"{name}={needed!r}"
    if layer.use_cudnn is False:
        yield "use_cudnn=False", "use_cudnn='auto'"


def _mask_problem(mask: Any, backend: str) -> tuple[str, str] | None:
    if mask is None:
        return None
    if backend != "tensorflow":
        return f"a mask, on {backend}", "drop the mask, pad on the right, and read each row's output at its own length"
    real = to_numpy(mask).astype(bool)
    if np.any(real[:, 1:] > real[:, :-1]):
        return "a mask that is not padded on the right", "pad at the end, as with pad_sequences(padding='post')"
    return None if real[:, 0].all() else ("a mask with an empty row", "give every row at least one step")
