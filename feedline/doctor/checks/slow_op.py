"""`slow-op`: times convolutions and dense layers on their own, against what this machine can multiply and move."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.doctor.findings import CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.utils.formatting import duration

# Multiples of the time that the device needs at best. Narrow convolutions reach the first in good libraries too, so
# between the two it takes another kernel that is measurably faster.
_SUSPECT = 4
_CERTAIN = 30
_MIN_SPEEDUP = 3
_MIN_STEP_SECONDS = 0.02
_TRACE_SECONDS = 2
_PROCESS_SECONDS = 20
_GPU_FIX = "Try channel counts that are multiples of 8, mixed precision, or the other setting of jit_compile."
_CPU_FIX = "Use a GPU, or another Keras backend, which has other kernels for the CPU."


@dataclass
class _LayerGroup:
    """All the layers of one Keras class. Those with equal settings and shapes share a key, and are timed once."""

    benchmarks: dict[Any, Any] = field(default_factory=dict)
    counts: Counter[Any] = field(default_factory=Counter)
    names: list[str] = field(default_factory=list)
    ideal_seconds: float = 0.0
    operations: float = 0.0


class _OneDnnTrial(NamedTuple):
    setting: str
    seconds: float


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    step = measured.step.seconds
    import keras

    from feedline.doctor import layer_timing

    kinds = tuple(kind for name, kind in vars(keras.layers).items() if name.startswith(("Conv", "Depthwise")))
    kinds += (keras.layers.Dense,)
    layers = [layer for layer in workload.layers(kinds) if hasattr(layer, "kernel")]
    if not layers:
        raise CheckSkipped("it times only convolutions and dense layers, and the model has none")
    if step < _MIN_STEP_SECONDS:
        raise CheckSkipped(f"a step under {duration(_MIN_STEP_SECONDS)} is too short to time its layers alone")
    measured.require_time(2 + step)
    calls = workload.calls(layers, measured.cached[len(measured.cached) // 2])
    rate, bandwidth = layer_timing.machine_limits(large=workload.on_gpu)
    groups = defaultdict[str, _LayerGroup](_LayerGroup)
    for number, (layer, shape, _) in enumerate(calls):
        wanted = 2 if number else 1  # The first layer needs no gradient of its input.
        gradients = wanted if workload.training and layer.trainable else 0
        settings = (getattr(layer, name, None) for name in ("strides", "padding", "dilation_rate"))
        key = (type(layer), shape, tuple(layer.kernel.shape), gradients, *settings)
        operations, size = layer_timing.cost_of(layer, shape)
        group = groups[next(base for base in type(layer).__mro__ if base in kinds).__name__]
        group.benchmarks[key] = layer_timing.LayerBenchmark(layer, shape, gradients)
        group.counts[key] += 1
        group.names.append(repr(layer.name))
        group.ideal_seconds += (1 + gradients) * (operations / rate + size / bandwidth)
        group.operations += (1 + gradients) * operations

    for kind, group in sorted(groups.items(), key=lambda entry: entry[0] == "Dense"):
        if step < _SUSPECT * group.ideal_seconds:
            continue
        forward, backward = _time_group(measured, group)
        seconds = forward + backward
        if seconds < max(step / 2, _SUSPECT * group.ideal_seconds):
            continue
        # A thin matrix product is far from the limit with either setting, and noise would pick the winner.
        other = None if kind == "Dense" else _other_onednn_setting(measured, group, seconds)
        if _remedy(measured, group, seconds, other):
            # Other programs may have been busy during the first timing alone.
            with contextlib.suppress(CheckSkipped):
                forward, backward = min((forward, backward), _time_group(measured, group), key=sum)
            seconds = forward + backward
        if remedy := _remedy(measured, group, seconds, other):
            best_seconds, fix = remedy
            gradient = f", {duration(backward)} of that for the gradient" if backward else ""
            evidence = (
                f"{kind}, in {', '.join(list(dict.fromkeys(group.names))[:4])}, takes {duration(seconds)} alone"
                f"{gradient}, and the whole step {duration(step)}. That is {group.operations / seconds / 1e9:,.1f} "
                f"GFLOP/s, on a device that multiplies matrices at {rate / 1e9:,.0f}."
            )
            yield min(seconds, step) * (1 - best_seconds / seconds), evidence, fix
        return


def _time_group(measured: Measurements, group: _LayerGroup) -> tuple[float, float]:
    """The seconds forward and backward."""
    from feedline.doctor.layer_timing import time_alone

    times: list[tuple[float, float]] = []
    for benchmark in group.benchmarks.values():
        measured.require_time(_TRACE_SECONDS if times else _TRACE_SECONDS + 2 * measured.step.seconds)
        times.append(time_alone(benchmark, jit=bool(measured.keras.model.jit_compile)))
    forward, backward = np.dot(list(group.counts.values()), times).tolist()
    return forward, backward


def _remedy(
    measured: Measurements, group: _LayerGroup, seconds: float, other: _OneDnnTrial | None
) -> tuple[float, str] | None:
    """The seconds that the layers could take, and the fix. None if they are fast enough."""
    if other and seconds >= _MIN_SPEEDUP * other.seconds:
        also = ", and turn jit_compile off" if measured.keras.model.jit_compile else ""
        action = f"Set TF_ENABLE_ONEDNN_OPTS={other.setting} before TensorFlow is imported{also}."
        result = f"These layers then took {duration(other.seconds)}, {seconds / other.seconds:.1f} times less."
        return other.seconds, f"{action} {result}"
    if seconds > _CERTAIN * group.ideal_seconds:
        return group.ideal_seconds, _GPU_FIX if measured.keras.on_gpu else _CPU_FIX
    return None


def _other_onednn_setting(measured: Measurements, group: _LayerGroup, seconds: float) -> _OneDnnTrial | None:
    """Neither setting is always the faster one, so the other has to be tried."""
    if measured.keras.backend != "tensorflow" or measured.keras.on_gpu:
        return None
    from feedline.compat.tensorflow import onednn_enabled
    from feedline.doctor.layer_timing import time_in_subprocess

    xla = measured.keras.model.jit_compile
    setting = "0" if onednn_enabled() and not xla else "1"
    timeout = min(max(_PROCESS_SECONDS, 5 * seconds), measured.seconds_left)
    times = time_in_subprocess(list(group.benchmarks.values()), {"TF_ENABLE_ONEDNN_OPTS": setting}, timeout)
    if times is None:
        reason = "a kernel looks slow, but the other oneDNN setting could not be timed beside it"
        if seconds < _CERTAIN * group.ideal_seconds:
            raise CheckSkipped(reason)
        measured.not_made["onednn"] = reason
    return _OneDnnTrial(setting, float(np.dot(list(group.counts.values()), times))) if times else None
