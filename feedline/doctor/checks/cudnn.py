"""`no-cudnn`"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.doctor.case import Case
from feedline.doctor.tensors import leaves, to_numpy

_NEEDED = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0,
    "unroll": False,
    "use_bias": True,
    "reset_after": True,
}


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    subject = case.keras
    import keras

    kinds = keras.layers
    backend = keras.backend.backend()
    on_gpu = subject.device.startswith("gpu")
    faults: list[tuple[str, str]] = []
    for layer in subject.layers(kinds.RNN):
        if isinstance(layer, kinds.LSTM | kinds.GRU):
            faults += [(f"{layer.name!r} has {wrong}", f"set {right}") for wrong, right in _wrong_settings(layer)]
            if on_gpu and backend == "jax" and isinstance(layer, kinds.GRU):
                faults.append((f"{layer.name!r} is a GRU on JAX", "use an LSTM, or Keras on torch or TensorFlow"))
        elif type(layer.cell) in (kinds.LSTMCell, kinds.GRUCell):
            name = type(layer.cell).__name__.removesuffix("Cell")
            faults.append((f"{layer.name!r} is RNN({name}Cell)", f"use keras.layers.{name}"))
    fused = subject.layers(kinds.LSTM | kinds.GRU)
    try:
        for layer, _, mask in subject.calls(fused, case.cached[0]) if fused else ():
            if fault := _mask_fault(leaves(mask)[0], backend):
                faults.append((f"{layer.name!r} gets {fault[0]}", fault[1]))
    except Exception:
        if not faults:  # Else the settings are worth telling without the masks.
            raise
    if faults:
        causes, fixes = (list(dict.fromkeys(column)) for column in zip(*faults, strict=True))
        effect = "" if on_gpu else " That costs nothing on this CPU, but several times the layer's time on a GPU."
        fix = "; ".join(fixes)
        evidence = f"The fused cuDNN kernel cannot run: {'; '.join(causes)}.{effect}"
        yield case.step.seconds * on_gpu, evidence, f"{fix[0].upper()}{fix[1:]}."


def _wrong_settings(layer: Any) -> Iterator[tuple[str, str]]:
    for name, needed in _NEEDED.items():
        value = getattr(layer, name, needed)
        value = getattr(value, "__name__", value)
        if value != needed:
            yield f"{name}={value!r}", f"{name}={needed!r}"
    if layer.use_cudnn is False:
        yield "use_cudnn=False", "use_cudnn='auto'"


def _mask_fault(mask: Any, backend: str) -> tuple[str, str] | None:
    if mask is None:
        return None
    if backend != "tensorflow":
        return f"a mask, on {backend}", "drop the mask, pad on the right, and read each row's output at its own length"
    real = to_numpy(mask).astype(bool)
    if np.any(real[:, 1:] > real[:, :-1]):
        return "a mask that is not padded on the right", "pad at the end, as with pad_sequences(padding='post')"
    return None if real[:, 0].all() else ("a mask with an empty row", "give every row at least one step")
