"""`no-cudnn`: a recurrent layer cannot use the fused cuDNN kernel.

What rules the kernel out differs between Keras's backends and versions, so the installed Keras is asked.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.compat import keras as keras_compat
from feedline.doctor.findings import CheckResults, first_line
from feedline.doctor.measurements import Measurements
from feedline.doctor.tensors import leaves, to_numpy

Problem = tuple[str, str]
"""A cause and its fix."""

_ACCEPTED = {"activation": "tanh", "recurrent_activation": "sigmoid", "unroll": False, "use_bias": True}


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    from keras import layers

    problems: list[Problem] = []
    fused = []
    for layer in workload.layers(layers.RNN):
        if not (cell := _kind_of(layer.cell)):
            continue
        if not keras_compat.has_cudnn_kernel(cell):
            # No setting of the layer is to blame then, and without a GPU nothing is lost.
            problems += [_missing_kernel(layer, cell)] if workload.on_gpu else []
        elif not isinstance(layer, layers.LSTM | layers.GRU):
            each = " for each cell" if isinstance(layer.cell, layers.StackedRNNCells) else ""
            problems.append((f"{layer.name!r} is RNN({cell.upper()}Cell)", f"use keras.layers.{cell.upper()}{each}"))
        else:
            fused.append(layer)
            problems += [(f"{layer.name!r} has {wrong}", f"set {right}") for wrong, right in _wrong_settings(layer)]
            if workload.model.jit_compile and keras_compat.torch_compile_avoids_cudnn(cell):
                problems.append((f"{layer.name!r} runs under torch.compile", "compile with jit_compile=False"))
    try:
        for layer, _, mask in workload.calls(fused, measured.cached[0]) if fused else ():
            if problem := _mask_problem(leaves(mask)[0], _kind_of(layer.cell), workload.backend):
                problems.append((f"{layer.name!r} gets {problem[0]}", problem[1]))
    except Exception as error:
        if not problems:  # Otherwise the wrong settings are worth reporting without the masks.
            raise
        measured.not_made["cudnn-masks"] = f"it failed with {first_line(error)}"
    if problems:
        causes, fixes = (list(dict.fromkeys(column)) for column in zip(*problems, strict=True))
        cpu_note = " That costs nothing on this CPU, but several times the layer's time on a GPU."
        fix = "; ".join(fixes)
        evidence = f"The fused cuDNN kernel cannot run: {'; '.join(causes)}.{'' if workload.on_gpu else cpu_note}"
        yield measured.step.seconds if workload.on_gpu else 0.0, evidence, f"{fix[0].upper()}{fix[1:]}."


def _kind_of(cell: Any) -> str:
    """`lstm`, `gru`, or nothing for a cell that cuDNN does not know."""
    from keras import layers

    if isinstance(cell, layers.StackedRNNCells):
        kinds = set(map(_kind_of, cell.cells))
        return kinds.pop() if len(kinds) == 1 else ""
    # A subclass counts, unless it has a step of its own.
    return {layers.LSTMCell.call: "lstm", layers.GRUCell.call: "gru"}.get(getattr(type(cell), "call", None), "")


def _missing_kernel(layer: Any, cell: str) -> Problem:
    import keras

    cause = f"Keras {keras.__version__} on {keras.backend.backend()} has none for the {cell.upper()} {layer.name!r}"
    other = "gru" if cell == "lstm" else "lstm"
    instead = f"use keras.layers.{other.upper()}" if keras_compat.has_cudnn_kernel(other) else "upgrade Keras"
    return cause, f"{instead}, or run Keras on TensorFlow"


def _wrong_settings(layer: Any) -> Iterator[tuple[str, str]]:
    for name, accepted in _ACCEPTED.items():
        value = getattr(layer, name)
        if not keras_compat.cudnn_accepts(**{name: value}):
            shown = getattr(value, "__name__", value)
            # Keras knows its activations by identity, so another function of the same name will not do.
            yield f"a custom {name}" if shown == accepted else f"{name}={shown!r}", f"{name}={accepted!r}"
    # These three are the same on every backend.
    if layer.recurrent_dropout:
        yield f"recurrent_dropout={layer.recurrent_dropout!r}", "recurrent_dropout=0"
    if not getattr(layer, "reset_after", True):
        yield "reset_after=False", "reset_after=True"
    if layer.use_cudnn is False:
        yield "use_cudnn=False", "use_cudnn='auto'"


def _mask_problem(mask: Any, cell: str, backend: str) -> Problem | None:
    if mask is None:
        return None
    if not keras_compat.cudnn_takes_mask(cell):
        return f"a mask, on {backend}", "drop the mask, pad on the right, and read each row's output at its own length"
    real = to_numpy(mask).astype(bool)
    # Keras asserts both inside the graph, where it is too late to choose the slower loop.
    effect = "which on a GPU stops the step with an error, unless it runs eagerly"
    if np.any(real[:, 1:] > real[:, :-1]):
        cause = f"a mask that is not padded on the right, {effect}"
        return cause, "pad at the end, as with pad_sequences(padding='post')"
    return None if real[:, 0].all() else (f"a mask with an empty row, {effect}", "give every row at least one step")
