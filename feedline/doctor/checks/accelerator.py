"""`no-accelerator`"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from feedline.doctor.case import Case
from feedline.doctor.findings import NotMade
from feedline.doctor.subject import FunctionSubject
from feedline.metrics.gpus import driver_fault, read_gpus

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_INSTALL = {
    "tensorflow": "pip install 'tensorflow[and-cuda]'",
    "torch": "install a CUDA build of torch that suits the driver",
    "jax": "pip install 'jax[cuda12]', and unset JAX_PLATFORMS",
}


def sees_gpu(framework: str) -> bool:
    module = sys.modules[framework]
    if framework == "tensorflow":
        return bool(module.config.get_visible_devices("GPU"))
    return bool(module.cuda.is_available() if framework == "torch" else module.default_backend() != "cpu")


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    gpus = read_gpus()
    if not gpus and not _card_on_the_bus():
        return
    if isinstance(case.subject, FunctionSubject):
        frameworks = [name for name in _INSTALL if name in sys.modules]
    else:
        frameworks = [sys.modules["keras"].backend.backend()]
    if not frameworks:
        raise NotMade("the step uses none of TensorFlow, torch and JAX")
    if any(map(sees_gpu, frameworks)):
        return
    blind = f"{' and '.join(frameworks)} {'sees' if len(frameworks) == 1 else 'see'} none"
    if not gpus:
        driver = f"its driver says: {driver_fault()}" if driver_fault() else "no driver for it is visible"
        fix = "Install or reload the driver until nvidia-smi works. Start a container with --gpus all."
        yield case.step.seconds, f"This machine has an NVIDIA card, but {blind}, and {driver}.", fix
        return
    fix = f"Give it CUDA support: {_INSTALL[frameworks[0]]}. Check that the script does not hide the GPU."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        hides_all = visible.strip() in ("", "-1")
        fix = f"CUDA_VISIBLE_DEVICES is {visible!r}; unset it." + ("" if hides_all else f" If that is not it: {fix}")
    yield case.step.seconds, f"This machine has {', '.join(gpu.name for gpu in gpus)}, but {blind}.", fix


def _card_on_the_bus() -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False
