"""What goes into a shard."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Payload = NDArray[Any] | bytes
BYTES = "bytes"


@dataclass(frozen=True)
class Example:
    id: str
    labels: dict[str, str | int]
    """Small values, kept in the index as well as the shard."""
    arrays: dict[str, Payload]

    @property
    def size(self) -> int:
        text = sum(len(str(value).encode()) for value in (self.id, *self.labels.values()))
        return text + sum(map(size_of, self.arrays.values()))


def size_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else payload.nbytes


def shape_of(payload: Payload) -> list[int]:
    return [len(payload)] if isinstance(payload, bytes) else list(payload.shape)


def dtype_of(payload: Payload) -> str:
    return BYTES if isinstance(payload, bytes) else _name_of(payload.dtype)


@functools.cache  # NumPy works it out anew each time, which is slow.
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


class DoesNotFit(Exception):
    """The shard cannot hold this example. Nothing of it was written."""
