"""Has the system read the next batches' examples from the disk, many at once, while the page cache lacks them."""

import resource
import threading

from feedline.batch import Allocate, Assemble, Batch, EnterStage, Feed
from feedline.plan.plan import Draw
from feedline.store.advice import CAN_ADVISE, will_need

_BYTES_AHEAD = 64 << 20
_MOST_STEPS_AHEAD = 64
# For what is already in memory the advice only costs time, so it stops after so many steps without a disk read.
_QUIET_STEPS = 32


class ReadAhead:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._lock = threading.Lock()
        self._until = self._next = self._steps_ahead = 0

    def make(self, step: int, draw: Draw, assemble: Assemble, allocate: Allocate, enter: EnterStage) -> Batch:
        blocks = _blocks_read()
        if step < self._until:
            enter("read")
            for later in self._claim(step):
                spans = self._feed.spans(self._feed.plan.draw(later))
                will_need(self._feed.store.files, spans)
                self._steps_ahead = min(_BYTES_AHEAD // max(int(spans.size.sum()), 1) + 1, _MOST_STEPS_AHEAD)
        batch = assemble(draw, allocate, enter)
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
