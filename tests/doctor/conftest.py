import gc

import pytest

from feedline.doctor import measurements
from feedline.doctor.checks import accelerator
from feedline.metrics.gpus import Gpu


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(measurements, "_ROUND_SECONDS", 0.2)


@pytest.fixture(autouse=True)
def _only_this_tests_objects():
    """A diagnosis looks at every object, and earlier tests have left millions."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def machine_gpus(monkeypatch, tmp_path):
    """None, whatever this machine has, until a test adds one."""
    gpus: list[Gpu] = []
    monkeypatch.setattr(accelerator, "read_gpus", lambda: gpus)
    monkeypatch.setattr(accelerator, "_PCI_DEVICES", tmp_path / "pci")
    return gpus
