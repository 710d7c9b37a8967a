"""What NVML says of this machine's NVIDIA GPUs, whatever a framework or CUDA_VISIBLE_DEVICES makes of them."""

import functools
from typing import Any, NamedTuple

import pynvml


class Gpu(NamedTuple):
    name: str
    utilization: float | None
    """The share of the last moment in which a kernel ran. MIG devices do not report it."""
    memory_bytes: int | None


def read_gpus() -> list[Gpu]:
    return [
        Gpu(
            name,
            _ask(lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100, handle),
            _ask(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used, handle),
        )
        for name, handle in _start()[0]
    ]


def driver_error() -> str | None:
    """What is wrong, if a driver is installed and does not start."""
    return _start()[1]


@functools.cache
def _start() -> tuple[list[tuple[str, Any]], str | None]:
    try:
        pynvml.nvmlInit()
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, number) for number in range(pynvml.nvmlDeviceGetCount())]
        return [(str(pynvml.nvmlDeviceGetName(handle)), handle) for handle in handles if handle is not None], None
    except pynvml.NVMLError as error:
        return [], None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)


def _ask(question: Any, subject: Any) -> Any:
    try:
        return question(subject)
    except pynvml.NVMLError:
        return None
