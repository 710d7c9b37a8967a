"""The frameworks, by the names that configs and calls give them."""

import importlib
from typing import Any

from feedline.errors import require_extra

MODULES = {"tf": "tensorflow", "torch": "torch", "jax": "jax"}
"""Each value also names feedline's extra and Keras's backend."""


def import_framework(name: str, purpose: str) -> Any:
    require_extra(MODULES[name], MODULES[name], purpose)
    return importlib.import_module(MODULES[name])
