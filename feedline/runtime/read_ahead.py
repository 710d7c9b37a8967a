"""Has the system read the next batches' examples from the disk, many at once, while the page cache lacks them."""

import resource
import threading

from feedline.batch import Allocate, Batch, Collator, EnterStage
from feedline.plan.plan import BatchIndices
from feedline.store.advice import CAN_ADVISE, will_need

_BYTES_AHEAD = 64 << 20
_MOST_STEPS_AHEAD = 64
# For what is already in memory the advice only costs time, so it stops after this many steps without a disk read.
_QUIET_STEPS = 32


class ReadAhead:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until = 0
        self._next = 0
        self._steps_ahead = 0

    def collate(
        self, collator: Collator, step: int, indices: BatchIndices, allocate: Allocate, enter: EnterStage
    ) -> Batch:
        blocks = _blocks_read()
        if step < self._until:
            enter("read")
            for later in self._claim(step):
                spans = collator.byte_ranges(collator.plan.indices(later))
                will_need(collator.store.files, spans)
                self._steps_ahead = min(_BYTES_AHEAD // max(int(spans.size.sum()), 1) + 1, _MOST_STEPS_AHEAD)
        batch = collator.collate(indices, allocate, enter)
        if _blocks_read() > blocks:
            self._until = step + _QUIET_STEPS
        return batch

    def stop(self) -> None:
        """It has no thread of its own."""

    def _claim(self, step: int) -> range:
        with self._lock:
            start = self._next if step <= self._next <= step + 2 * _MOST_STEPS_AHEAD else step
            self._next = max(start, step + self._steps_ahead + 1)
            return range(start, self._next)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if CAN_ADVISE else 0
