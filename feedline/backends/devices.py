"""Chooses a GPU, or says why there is none."""

import ctypes
import os

from feedline.config.device import Device
from feedline.errors import ConfigError, SetupError
from feedline.runtime.ranks import local_rank
from feedline.utils.formatting import counted


def parse_device(name: object) -> Device:
    if device := Device.parse(str(name)):
        return device
    raise ConfigError(f"{name!r} is not a device; write gpu, gpu:1, cpu, or auto for a GPU if there is one")


def choose_gpu(device: Device, gpus: int, framework: str, missing_support: str) -> int | None:
    """The number of a GPU among the `gpus` that the framework sees, or None for the CPU.

    `missing_support` is the advice for when the driver has a GPU and the framework does not.
    """
    if device.kind == "cpu" or (device.kind == "auto" and not gpus):
        return None
    if not gpus:
        raise SetupError(
            f"the device is {device}, but {framework} finds no GPU: {driver_gpus()[1] or missing_support}. "
            "To run without one, set the device to cpu or auto."
        )
    # A launcher that shows each process one GPU has already chosen.
    number = device.number if device.number is not None else (local_rank() or 0) if gpus > 1 else 0
    if number >= gpus:
        asked = f"the device is {device}" + (f" and the local rank is {number}" if device.number is None else "")
        raise SetupError(
            f"{asked}, but {framework} sees {counted(gpus, 'GPU')}, numbered from 0. "
            "Choose one of those, or check CUDA_VISIBLE_DEVICES."
        )
    return number


def check_cpu(device: Device, cpus: int, framework: str) -> int:
    if (number := device.number or 0) >= cpus:
        raise SetupError(f"the device is {device}, but {framework} has {counted(cpus, 'CPU device')}. Write cpu.")
    return number


def driver_gpus() -> tuple[int, str | None]:
    """How many the NVIDIA driver shows, and if none then why."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return 0, f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides them all"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "no NVIDIA driver is installed, or the container was started without one (try nvidia-smi)"
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if count.value:
        return count.value, None
    among = f" among CUDA_VISIBLE_DEVICES={visible}" if visible else ""
    return 0, f"the NVIDIA driver reports none{among} (CUDA status {status}; try nvidia-smi)"
