"""Batches as torch tensors. For a GPU they are assembled in pinned memory and copied on a stream of their own."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.backends import devices
from feedline.batch import Batch, Finish
from feedline.config.device import Device
from feedline.runtime.backend import Carrier, Tensors
from feedline.runtime.buffers import Memory


def torch_carrier(name: Any) -> Carrier:
    device = _resolve(name)
    return _CudaCarrier(device) if device.type == "cuda" else _TorchCarrier(device)


class _TorchCarrier(Carrier):
    def __init__(self, device: Any) -> None:
        self._device = device
        self.destination = ("torch", device)
        self.work = devices.work_for(accelerator=device.type != "cpu")

    def carry(self, batch: Batch, finish: Finish | None) -> Tensors:
        tensors = {key: self._copy(array) for key, array in batch.items()}
        return finish.apply(tensors, functools.partial(finish.compute, self)) if finish else tensors

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.to(getattr(torch, dtype.name))

    def constant(self, array: NDArray[np.float32]) -> Any:
        return self._copy(array)

    def _copy(self, array: NDArray[Any]) -> Any:
        return torch.from_numpy(array).to(self._device, non_blocking=self._device.type == "cuda")


class _CudaCarrier(_TorchCarrier):
    @functools.cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def new_memory(self, size: int) -> Memory:
        with torch.cuda.device(self._device):  # Else every rank would open a context on GPU 0.
            return memoryview(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy())

    def carry(self, batch: Batch, finish: Finish | None) -> Tensors:
        torch.cuda.set_device(self._device)  # For this thread only.
        with torch.cuda.stream(self._stream):
            tensors = super().carry(batch, finish)
        arrived = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning on a core.
        arrived.record(self._stream)
        arrived.synchronize()
        return tensors

    def receive(self, tensors: Tensors) -> Tensors:
        # Else the allocator would give a dropped tensor's memory to the next copy while the step still reads it.
        stream = torch.cuda.current_stream(self._device)
        for tensor in tensors.values():
            tensor.record_stream(stream)
        return tensors


def _resolve(name: Any) -> Any:
    if name is None:
        name = torch.get_default_device()
    if isinstance(name, torch.device) and name.type not in ("cpu", "cuda"):
        return name
    device = Device("gpu", name) if isinstance(name, int) else devices.parse_device(name)
    gpus = torch.cuda.device_count() if device.kind != "cpu" and torch.cuda.is_available() else 0
    if gpus and device.number is None and torch.cuda.is_initialized() and torch.cuda.current_device():
        return torch.device("cuda", torch.cuda.current_device())  # The script has called torch.cuda.set_device.
    advice = "the driver is too old for it" if torch.version.cuda else "this is its CPU build, so install a CUDA one"
    number = devices.choose_gpu(device, gpus, f"torch {torch.__version__}", advice)
    return torch.device("cpu") if number is None else torch.device("cuda", number)
