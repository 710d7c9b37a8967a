"""The queues between a source of batches and one consumer: on the host and, with a carrier, on a device."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from feedline.batch import Allocate, ArraySpec, Batch, EnterStage, Finish
from feedline.metrics.meters import Meters
from feedline.metrics.stats import DEVICE_QUEUE, HOST_QUEUE, TRANSFER_STAGE
from feedline.runtime.backend import Carrier, Tensors
from feedline.runtime.buffers import BufferPool, new_memory
from feedline.runtime.prefetch import Prefetcher

# Beyond the queues: the batch in use, the one before it, and a few that a framework frees late.
_BUFFERS_IN_USE = 4


class Depths(NamedTuple):
    host: int
    device: int
    threads: int


class Supply(NamedTuple):
    make: Callable[[int, Allocate, EnterStage], Batch]
    """The batch of a step. It must not refer to the stream, or the threads would keep that alive."""
    specs: list[dict[str, ArraySpec]]
    finish: Finish | None = None
    compile: Callable[[Allocate], None] | None = None


class Lane:
    def __init__(self, supply: Supply, carrier: Carrier | None, depths: Depths, meters: Meters) -> None:
        self._carrier = carrier
        specs = supply.specs
        self.capacities = {HOST_QUEUE: depths.host} | ({DEVICE_QUEUE: depths.device} if carrier else {})
        sizes = (max(math.prod(each[key].shape) * each[key].dtype.itemsize for each in specs) for key in specs[0])
        most_free = sum(self.capacities.values()) + _BUFFERS_IN_USE
        self._pool = pool = BufferPool(sizes, most_free, carrier.new_memory if carrier else new_memory)
        if supply.compile:
            # Compiling here, not on the threads, keeps it out of the meters and within reach of Ctrl-C.
            supply.compile(pool.allocate)

        def make(step: int, enter: EnterStage) -> Batch:
            return supply.make(step, pool.allocate, enter)

        host = Prefetcher(make, HOST_QUEUE, depths.host, depths.threads, meters, last=carrier is None)
        self._queues = [host]
        """The consumer's first."""
        if carrier:
            transfer = functools.partial(_transfer, host, carrier, supply.finish)
            self._queues.insert(0, Prefetcher(transfer, DEVICE_QUEUE, depths.device, 1, meters, last=True))

    def take(self, step: int) -> Tensors:
        batch = self._queues[0].take(step)
        return self._carrier.receive(batch) if self._carrier else batch

    def rest(self) -> None:
        """Drop the prefetched batches, and make no more until the next `take`."""
        for queue in self._queues:
            queue.rest()

    def stop(self) -> None:
        for queue in self._queues:
            queue.stop()

    def close(self) -> None:
        self.stop()
        for queue in self._queues:
            queue.join()
        self._pool.release()


def _transfer(host: Prefetcher, carrier: Carrier, finish: Finish | None, step: int, enter: EnterStage) -> Tensors:
    batch = host.take(step)
    enter(TRANSFER_STAGE)
    return carrier.carry(batch, finish)
