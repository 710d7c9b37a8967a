"""`Backend`: takes batches to one device of one framework."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from feedline.batch import Batch, DeviceStage, Tensors
from feedline.runtime.buffers import Memory, new_memory


class Backend(ABC):
    """A backend is also the `Ops` that it runs a device stage with."""

    destination: Hashable
    """Equal for backends that can replace each other."""
    runs_device_stage: bool
    """Only on an accelerator: with no bus to cross, the host's kernels are the quickest way to finish a batch."""
    computes_spectrograms = False

    def new_memory(self, size: int) -> Memory:
        """Host memory for batches to be collated in."""
        return new_memory(size)

    @abstractmethod
    def transfer(self, batch: Batch, stage: DeviceStage | None) -> Tensors:
        """Runs on the transfer thread, and returns only once the device has it all and `batch` may be reused."""

    def receive(self, tensors: Tensors) -> Tensors:
        """Runs on the consumer's thread."""
        return tensors
