"""A step and its input, which can be run alone or together."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from feedline.doctor import loaders
from feedline.doctor.timing import Stopwatch


class Subject(ABC):
    loader: str
    """One of the kinds in `loaders`."""
    no_input: str | None = None
    """Why there is no input to time, if there is none."""

    @abstractmethod
    def batches(self) -> Generator[Any, None, None]:
        """One pass over the input."""

    def build(self, batch: Any) -> None:  # noqa: B027
        """Create the weights that the first step would, without taking it."""

    @abstractmethod
    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        """Step on these batches, over and over."""

    @abstractmethod
    def run_fed(self, stopwatch: Stopwatch) -> None:
        """Step on the input, as training does."""


class FunctionSubject(Subject):
    def __init__(self, step: Callable[..., Any], data: Any, batch_size: int) -> None:
        self._data = data
        self._batch_size = batch_size
        self.loader = loaders.kind_of(data)
        self._step = step
        self._takes_parts = _required_arguments(step) > 1

    def batches(self) -> Generator[Any, None, None]:
        yield from loaders.in_batches(self._data, self._batch_size) if self.loader == loaders.ARRAYS else self._data

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        self._run(itertools.cycle(batches), stopwatch)

    def run_fed(self, stopwatch: Stopwatch) -> None:
        while self._run(self.batches(), stopwatch) and not stopwatch.done:
            stopwatch.begin_pass()

    def _run(self, batches: Iterator[Any], stopwatch: Stopwatch) -> bool:
        stepped = False
        for batch in batches:
            stopwatch.tick(self._step(*batch) if self._takes_parts else self._step(batch))
            stepped = True
            if stopwatch.done:
                break
        return stepped


def _required_arguments(step: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
