"""Finds a backend's carrier, and imports its framework only then."""

from typing import Any

from feedline.backends.frameworks import import_framework
from feedline.errors import require_extra
from feedline.runtime.backend import Carrier
from feedline.runtime.loader import Loader


def for_framework(name: str, loader: Loader, device: Any) -> Carrier:
    import_framework(name, f"as_{name}()")
    if name == "torch":
        from feedline.backends.torch import torch_carrier

        return torch_carrier(device)
    if name == "jax":
        from feedline.backends.jax import jax_carrier

        return jax_carrier(device, loader.rank)
    from feedline.backends.tensorflow import devices as tf_devices

    return tf_devices.EagerCarrier(tf_devices.resolve(device) or tf_devices.HOST)


def for_dali(loader: Loader, device: Any, to: str | None) -> Carrier:
    require_extra("dali", "nvidia.dali", "as_dali()")
    from feedline.backends.dali import DaliCarrier

    return DaliCarrier(device, to, most_rows=max(specs["index"].shape[0] for specs in loader.specs))
