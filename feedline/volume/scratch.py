"""Large work arrays that each thread keeps from batch to batch. Fresh memory would cost a page fault every 4 kB."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Scratch(threading.local):
    def __init__(self) -> None:
        self._kept: dict[str, NDArray[np.uint8]] = {}

    def array(self, purpose: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Uninitialised, and valid until this thread asks for the same purpose again."""
        size = math.prod(shape) * dtype.itemsize
        if purpose not in self._kept or len(self._kept[purpose]) < size:
            self._kept[purpose] = np.empty(size, np.uint8)
        return self._kept[purpose][:size].view(dtype).reshape(shape)
