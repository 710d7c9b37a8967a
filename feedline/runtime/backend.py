"""What a backend hands to the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from feedline.batch import Batch, Finish, Work
from feedline.runtime.buffers import Memory, new_memory

Tensors = dict[str, Any]


class Carrier(ABC):
    """Takes batches to one device of one framework."""

    destination: Hashable
    """Equal for carriers that could stand in for each other."""
    work: Work
    """How much of a batch's arithmetic it takes over from the host."""

    def new_memory(self, size: int) -> Memory:
        """Host memory for batches to be assembled in."""
        return new_memory(size)

    @abstractmethod
    def carry(self, batch: Batch, finish: Finish | None) -> Tensors:
        """Runs on the transfer thread, and returns only once the device has it all and `batch` may be reused."""

    def receive(self, tensors: Tensors) -> Tensors:
        """Runs on the consumer's thread."""
        return tensors
