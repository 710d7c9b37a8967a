"""`slow-op`: times convolutions and dense layers on their own, against what this machine can multiply and move."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline.doctor.case import Case
from feedline.doctor.findings import NotMade
from feedline.utils.formatting import duration

# In times the machine's limit. Narrow convolutions reach the first in sound libraries too, so between the two it takes
# another kernel that is measurably quicker.
_SUSPECT = 4
_CERTAIN = 30
_QUICKER = 3
_SHORTEST_STEP = 0.02
_TRACE_SECONDS = 2
_PROCESS_SECONDS = 20


@dataclass
class _Kernel:
    """All the layers of one kind."""

    keys: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    forward: float = 0.0
    backward: float = 0.0
    at_best: float = 0.0
    operations: float = 0.0


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    subject = case.keras
    step = case.step.seconds
    import keras

    from feedline.doctor import layer_timing

    kinds = tuple(kind for name, kind in vars(keras.layers).items() if name.startswith(("Conv", "Depthwise")))
    layers = [layer for layer in subject.layers((*kinds, keras.layers.Dense)) if hasattr(layer, "kernel")]
    if step < _SHORTEST_STEP or not layers:
        return
    case.need(2 + step)
    calls = subject.calls(layers, case.cached[len(case.cached) // 2])
    rate, bandwidth = layer_timing.machine_limits(large=subject.device.startswith("gpu"))
    kernels: dict[str, _Kernel] = {}
    probes = {}
    for number, (layer, shape, _) in enumerate(calls):
        gradients = (1 + (number > 0)) * (subject.training and layer.trainable)  # The first input needs none.
        settings = (getattr(layer, name, None) for name in ("strides", "padding", "dilation_rate"))
        key = (type(layer), shape, tuple(layer.kernel.shape), gradients, *settings)
        probes[key] = layer_timing.Probe(layer, shape, gradients)
        operations, size = layer_timing.cost_of(layer, shape)
        kernel = kernels.setdefault(type(layer).__name__, _Kernel())
        kernel.keys.append(key)
        kernel.names.append(repr(layer.name))
        kernel.at_best += (1 + gradients) * (operations / rate + size / bandwidth)
        kernel.operations += (1 + gradients) * operations

    for kind, kernel in sorted(kernels.items(), key=lambda entry: entry[0] == "Dense"):
        if step < _SUSPECT * kernel.at_best:
            continue
        own = {key: probes[key] for key in kernel.keys}
        for number, (key, probe) in enumerate(own.items()):
            case.need(_TRACE_SECONDS + 2 * step * (number == 0))
            forward, backward = layer_timing.time_alone(probe, jit=bool(subject.model.jit_compile))
            kernel.forward += forward * kernel.keys.count(key)
            kernel.backward += backward * kernel.keys.count(key)
        seconds = kernel.forward + kernel.backward
        if seconds < max(step / 2, _SUSPECT * kernel.at_best):
            continue
        # A thin matrix product is far from the limit with either setting, and noise would pick the winner.
        quicker = None if kind == "Dense" else _other_onednn_setting(case, own, kernel)
        if quicker or seconds > _CERTAIN * kernel.at_best:
            gradient = f", {duration(kernel.backward)} of that for the gradient" if kernel.backward else ""
            yield (
                min(seconds, step) * (1 - (quicker[0] if quicker else kernel.at_best) / seconds),
                f"{kind}, in {', '.join(list(dict.fromkeys(kernel.names))[:4])}, takes {duration(seconds)} alone"
                f"{gradient}, and the whole step {duration(step)}. That is {kernel.operations / seconds / 1e9:,.1f} "
                f"GFLOP/s, on a device that multiplies matrices at {rate / 1e9:,.0f}.",
                quicker[1] if quicker else _general_fix(on_gpu=subject.device.startswith("gpu")),
            )
        return


def _other_onednn_setting(case: Case, probes: dict[Any, Any], kernel: _Kernel) -> tuple[float, str] | None:
    """The seconds and the fix. Neither setting is always the quicker one, so it has to be tried."""
    from feedline.doctor.keras_subject import BACKEND
    from feedline.doctor.layer_timing import time_elsewhere

    if BACKEND != "tensorflow" or case.keras.device.startswith("gpu"):
        return None
    from feedline.compat.tensorflow import onednn_enabled

    xla = case.keras.model.jit_compile
    seconds = kernel.forward + kernel.backward
    setting = "0" if onednn_enabled() and not xla else "1"
    timeout = min(max(_PROCESS_SECONDS, 5 * seconds), case.seconds_left)
    times = time_elsewhere(list(probes.values()), {"TF_ENABLE_ONEDNN_OPTS": setting}, timeout)
    if times is None and seconds < _CERTAIN * kernel.at_best:
        raise NotMade("a kernel looks slow, but the other oneDNN setting could not be timed beside it")
    other = sum(each * kernel.keys.count(key) for key, each in zip(probes, times, strict=True)) if times else seconds
    if seconds < _QUICKER * other:
        return None
    return other, (
        f"Set TF_ENABLE_ONEDNN_OPTS={setting} before TensorFlow is imported{', and turn jit_compile off' * bool(xla)}. "
        f"These layers then took {duration(other)}, {seconds / other:.1f} times less."
    )


def _general_fix(*, on_gpu: bool) -> str:
    if on_gpu:
        return "Try channel counts that are multiples of 8, mixed precision, or the other setting of jit_compile."
    return "Use a GPU, or another Keras backend, which has other kernels for the CPU."
