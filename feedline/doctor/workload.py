"""A step and its input, which can be run alone or together."""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

from feedline.doctor import inputs
from feedline.doctor.timing import Stopwatch


class Workload(Protocol):
    input_kind: str
    """One of the kinds in `inputs`."""
    why_no_input: str | None = None
    """Why there is no input to time, if there is none."""
    where: str | None = None
    """The script's line that starts the loop, if there is a script."""
    traced_step: Callable[[], Any] | None = None
    """For a TensorFlow loop, gives its step as a ConcreteFunction, or raises CheckSkipped."""

    def batches(self) -> Generator[Any, None, None]:
        """One pass over the input."""

    def build(self, batch: Any) -> None:
        """Create the weights that the first step would, without taking it."""
        return None

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        """Run steps on these batches, repeating them until the stopwatch is done."""

    def run_with_input(self, stopwatch: Stopwatch) -> None:
        """Run steps on the real input, as training does."""


class FunctionWorkload(Workload):
    def __init__(self, step: Callable[..., Any], data: Any, batch_size: int) -> None:
        self._data = data
        self._batch_size = batch_size
        self.input_kind = inputs.kind_of(data)
        self._step = step
        self._unpacks_batch = _required_arguments(step) > 1

    def batches(self) -> Generator[Any, None, None]:
        yield from inputs.in_batches(self._data, self._batch_size) if self.input_kind == inputs.ARRAYS else self._data

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        self._run(itertools.cycle(batches), stopwatch)

    def run_with_input(self, stopwatch: Stopwatch) -> None:
        while self._run(self.batches(), stopwatch):
            stopwatch.begin_pass()

    def _run(self, batches: Iterator[Any], stopwatch: Stopwatch) -> bool:
        """Whether another pass is worth starting: this one gave a batch, and the stopwatch wants more."""
        stepped = False
        for batch in batches:
            stopwatch.tick(self._step(*batch) if self._unpacks_batch else self._step(batch))
            stepped = True
            if stopwatch.done:
                return False
        return stepped


def _required_arguments(step: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
