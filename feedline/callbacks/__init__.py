"""Keras callbacks."""

from feedline.errors import require_keras

require_keras("feedline.callbacks")

from feedline.callbacks.checkpoint import Checkpoint  # noqa: E402
from feedline.callbacks.input_meters import InputMeters  # noqa: E402

__all__ = ["Checkpoint", "InputMeters"]
