"""What NVML says of this machine's NVIDIA GPUs, whatever a framework or CUDA_VISIBLE_DEVICES makes of them."""

import functools
from typing import Any, NamedTuple

import pynvml


class Gpu(NamedTuple):
    name: str
    utilization: float | None
    """The fraction of the last sample period in which a kernel ran. MIG devices do not report it."""
    memory_bytes: int | None


def read_gpus() -> list[Gpu]:
    return [_read_gpu(name, handle) for name, handle in _start()[0]]


def _read_gpu(name: str, handle: Any) -> Gpu:
    utilization = _query(lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100, handle)
    return Gpu(name, utilization, _query(lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used, handle))


def driver_error() -> str | None:
    """What is wrong, if a driver is installed and does not start."""
    return _start()[1]


@functools.cache
def _start() -> tuple[list[tuple[str, Any]], str | None]:
    try:
        pynvml.nvmlInit()
        handles = [_query(pynvml.nvmlDeviceGetHandleByIndex, number) for number in range(pynvml.nvmlDeviceGetCount())]
        return [(str(pynvml.nvmlDeviceGetName(handle)), handle) for handle in handles if handle is not None], None
    except pynvml.NVMLError as error:
        return [], None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)


def _query(function: Any, argument: Any) -> Any:
    try:
        return function(argument)
    except pynvml.NVMLError:
        return None
