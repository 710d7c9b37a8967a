"""What a script's own loop and a trainer's have in common, once their step can be run on any batch."""

import copy
import itertools
import time
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from typing import Any

from feedline.doctor import inputs
from feedline.doctor.loops.events import Events
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.tensors import HOST
from feedline.doctor.timing import Stopwatch
from feedline.doctor.workload import FunctionWorkload


class ScriptLoop(FunctionWorkload):
    where: str
    framework: str | None = None
    """The one that computes its gradients."""
    device = HOST
    is_repeated = True
    """Whether the script trains for more than one epoch."""
    loader_prefix = ""
    """What the script writes before the names of a DataLoader's arguments."""

    def __init__(self, where: str, events: Events, guard: WriteGuard) -> None:
        self.input_kind = inputs.OTHER
        self.where = where
        self.events = events
        self._guard = guard
        self.read_ahead: Callable[[], Iterator[Any]] | None = None
        """Stands in for `batches` while prefetching is tried."""

    @property
    def is_asynchronous(self) -> bool:
        """Whether a step is still being computed while the loop gets the next batch."""
        return self.framework == "jax" or self.device != HOST

    @property
    def is_in_step(self) -> bool:
        """Whether this thread is running a step, and not the input."""
        return self._guard.is_active

    def batches(self) -> Generator[Any, None, None]:
        raise NotImplementedError

    def take_step(self, batch: Any) -> Any:
        """Returns some of the step's results, to wait for."""
        raise NotImplementedError

    def gives_data(self, batch: Any) -> bool:
        """False if the batch is only a step's number, so that the loop's real input is hidden in its step."""
        return True

    def batches_for_a_thread(self) -> Iterator[Any]:
        """One pass that can run beside the steps."""
        return self.batches()

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        for batch in self._repeating(batches):
            stopwatch.tick(self._guarded_step(batch))
            if stopwatch.done:
                return

    def run_with_input(self, stopwatch: Stopwatch) -> None:
        while self._run_pass(stopwatch):
            stopwatch.begin_pass()

    def _repeating(self, batches: Sequence[Any]) -> Iterator[Any]:
        return itertools.cycle(batches)

    def _guarded_step(self, batch: Any) -> Any:
        batch = _copy_of_containers(batch)
        with self._guard.active():
            return self.take_step(batch)

    def _run_pass(self, stopwatch: Stopwatch) -> bool:
        """Whether another pass is worth starting: this one gave a batch, and the stopwatch wants more."""
        asked = time.perf_counter()
        stepped = False
        for batch in (self.read_ahead or self.batches)():
            fetch_seconds = time.perf_counter() - asked
            stopwatch.tick(self._guarded_step(batch), fetch_seconds=fetch_seconds)
            stepped = True
            if stopwatch.done:
                return False
            asked = time.perf_counter()
        return stepped


def _copy_of_containers(batch: Any) -> Any:
    """A batch is used again, and a step may change it, as with `batch.pop("labels")`."""
    if type(batch) in (list, tuple):
        # Not a long list of tokens or file names, which would only cost time.
        return type(batch)(map(_copy_of_containers, batch)) if len(batch) <= 16 else batch
    if isinstance(batch, MutableMapping):
        duplicate = copy.copy(batch)
        duplicate.update({key: _copy_of_containers(value) for key, value in batch.items()})
        return duplicate
    return batch
