"""Batches through a DALI pipeline, which takes them from the plan by `external_source` and finishes them."""

from typing import Any

import loky
import numpy as np
from numpy.typing import NDArray
from nvidia import dali

from feedline.backends import devices
from feedline.backends.frameworks import MODULES, import_framework
from feedline.batch import Batch, DeviceStage, Tensors
from feedline.errors import ConfigError
from feedline.runtime.backend import Backend

_MOST_THREADS = 8
_TYPES = {"float32": dali.types.FLOAT, "float16": dali.types.FLOAT16}


class DaliBackend(Backend):
    """DALI runs one batch at a time on the transfer thread. So the device queue is feedline's, and can be measured."""

    runs_device_stage = True
    computes_spectrograms = True

    def __init__(self, name: Any, to: str | None, most_rows: int) -> None:
        device = devices.parse_device("auto" if name is None else name)
        self._gpu = devices.choose_gpu(device, 0 if device.kind == "cpu" else devices.driver_gpus()[0], "DALI", "")
        self._to = to
        self._convert = _converter(to)
        self._most_rows = most_rows
        self.destination = ("dali", self._gpu, to)
        self._pipeline: Any = None
        self._outputs: list[str] = []

    def transfer(self, batch: Batch, stage: DeviceStage | None) -> Tensors:
        # DALI has one sample for each row of everything, so a scalar travels once a row.
        scalars = {key for key, array in batch.items() if not array.ndim}
        inputs = batch | {key: np.full(len(batch["index"]), batch[key]) for key in scalars}
        if self._pipeline is None:
            self._build(inputs, stage)
        outputs = zip(self._outputs, self._pipeline.run(**inputs), strict=True)
        return {key: samples[0] if key in scalars else samples.as_tensor() for key, samples in outputs}

    def receive(self, tensors: Tensors) -> Tensors:
        # Here, since DLPack ties a tensor's memory to the stream of the thread that asks for it.
        return {key: self._convert(tensor) for key, tensor in tensors.items()}

    def _build(self, inputs: Batch, stage: DeviceStage | None) -> None:
        threads = min(loky.cpu_count(), _MOST_THREADS)
        pipeline = dali.Pipeline(self._most_rows, threads, self._gpu, prefetch_queue_depth=1, exec_dynamic=True)
        with pipeline:
            nodes = {}
            for key, array in inputs.items():
                # TensorFlow keeps int32 on the host.
                to_gpu = self._gpu is not None and not (self._to == "tf" and array.dtype == np.int32)
                # An output must not share a buffer that goes back to the pool.
                used_up = to_gpu or (stage is not None and key in stage.inputs)
                node = dali.fn.external_source(name=key, no_copy=used_up, ndim=array.ndim - 1)
                nodes[key] = node.gpu() if to_gpu else node
            if stage:
                nodes = stage.apply(self, nodes)
            pipeline.set_outputs(*nodes.values())
        pipeline.build()
        self._pipeline = pipeline
        self._outputs = list(nodes)

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return dali.fn.cast(array, dtype=_TYPES[dtype.name])

    def constant(self, array: NDArray[np.float32]) -> Any:
        return dali.types.Constant(array, device="cpu" if self._gpu is None else "gpu")

    def spectrogram(self, audio: Any, window: NDArray[np.float32], hop: int, fft_size: int) -> Any:
        # DALI rounds the centre of an odd window down and feedline up; one more zero makes them agree.
        weights = window.tolist() + [0.0] * (len(window) % 2)
        return dali.fn.spectrogram(
            audio,
            nfft=fft_size,
            window_fn=weights,
            window_length=len(weights),
            window_step=hop,
            reflect_padding=False,
            layout="tf",
        )

    def mel_filter_bank(self, power: Any, filters: NDArray[np.float32], rate: int, band: tuple[float, float]) -> Any:
        # DALI has no matrix product, but it builds the same filters itself.
        low, high = band
        return dali.fn.mel_filter_bank(power, nfilter=len(filters), sample_rate=rate, freq_low=low, freq_high=high)

    def log(self, values: Any, floor: float) -> Any:
        return dali.math.log(dali.math.max(values, floor))


def _converter(to: str | None) -> Any:
    """A function from a DALI tensor to one of that framework."""
    if to is None:
        return lambda tensor: tensor
    if to == "numpy":
        return lambda tensor: np.asarray(tensor.as_cpu())
    if to not in MODULES:
        raise ConfigError(f"as_dali: `to` is {to!r}; use tf, torch, jax or numpy, or leave it out for DALI's tensors")
    framework = import_framework(to, f"as_dali(to={to!r})")
    if to == "tf":
        return lambda tensor: framework.experimental.dlpack.from_dlpack(tensor.__dlpack__())
    return framework.from_dlpack if to == "torch" else framework.numpy.from_dlpack
