"""What a kind of data tells the job: which examples there are, how to convert one, and what to fit to them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.config.splits import Splits
from feedline.errors import ConfigError
from feedline.preprocess.output.splits import Cuts, assign_splits
from feedline.preprocess.sources.discovery import Discovery, Source
from feedline.runtime.user_functions import Function, TransformError, Values, functions_of
from feedline.store.example import Example

Totals = dict[str, NDArray[np.float64]]


class Dropped(Exception):
    """A transform returned None, which leaves the example out."""


@dataclass(frozen=True)
class Transforms:
    """The user's functions, in order. False if there are none."""

    functions: list[Function]
    keys: tuple[str, ...]
    """As in `Preprocessor.transform_keys`."""
    enter: EnterStage = lambda stage: None
    stage: str = ""
    """The stage that the time after each function counts for."""

    def __bool__(self) -> bool:
        return bool(self.functions)

    def digests(self) -> list[Any]:
        """Load the functions, and describe their code and arguments."""
        return [[function.check(), function.transform.model_dump(include={"args"})] for function in self.functions]

    def __call__(self, example: Values) -> Values:
        """Raises Dropped or TransformError. The id stays, since splits and updates go by it."""
        example_id = example["id"]
        for number, function in enumerate(self.functions):
            self.enter(function.stage)
            result = function(example, repr(example_id), partial(np.random.default_rng, [number, *example_id.encode()]))
            self.enter(self.stage)
            if result is None:
                raise Dropped(f"examples dropped by `{function.name}`")
            if result.setdefault("id", example_id) != example_id:
                raise TransformError(f"`{function.name}` changed the id {example_id!r}; leave ids as they are")
            example = result
        if self.keys and (unknown := [key for key in example if key not in ("id", *self.keys)]):
            raise TransformError(
                f"a transform gave {example_id!r} the key {unknown[0]!r}, and this kind of data stores only "
                f"{', '.join(self.keys)}; remove it, or add it at run time"
            )
        if self.keys and self.keys[0] not in example:
            raise TransformError(f"a transform left {example_id!r} without {self.keys[0]!r}; return it too")
        return example


@dataclass
class Converted:
    """One example as it goes into a shard."""

    example: Example
    totals: Totals = field(default_factory=dict)
    """Arrays that are summed over the train split, for `Preprocessor.fit`."""
    notes: Sequence[str] = ()
    """What was done to the file, such as "files downmixed". The summary counts the examples with each note."""
    indexed: tuple[str, ...] = ()
    """Small arrays that the index repeats as `NAME_values`, so that planning reads no shard."""


class FitInput(NamedTuple):
    """What is known of a dataset once all its examples are in shards."""

    table: Any
    """The index: an Arrow table with a row for each example."""
    is_train: NDArray[np.bool_]
    totals: Totals
    earlier: dict[str, Any]
    """What the published dataset has fitted. Keep it wherever it still applies, so that trained models stay valid."""


@dataclass
class Fit:
    """What is learned from a whole dataset, such as a vocabulary or a mean."""

    fitted: dict[str, Any] = field(default_factory=dict)
    """Stored in the manifest, as JSON."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Further index columns, as Arrow arrays."""
    notes: dict[str, int] = field(default_factory=dict)


class Preprocessor(ABC):
    """The offline half of a kind of data.

    A subclass sets `kind` and writes `discover`, `read` and `convert`. The rest is optional. The methods stand in the
    order in which a job calls them. The object is pickled for the worker processes, where `read` and `convert` run.
    """

    kind: str
    needs_workers = True
    """False if converting is quick, and calls nothing that could crash or hang."""
    id_labels: tuple[str, ...] = ("speaker", "subject")
    """The labels that `id_pattern` may take from an id."""
    transform_keys: tuple[str, ...] = ()
    """The keys that the user's transforms may return, of which the first is required. If empty, any key will do."""

    def __init__(self, settings: PreprocessSettings) -> None:
        self.transforms = Transforms(functions_of(settings.transforms), self.transform_keys)
        self.shard_settings: dict[str, Any] = {}
        """The settings that decide the bytes of a shard. Shards made under others are not reused."""

    @abstractmethod
    def discover(self, source: SourceSettings, files: list[Path], found: Discovery) -> None:
        """Add a `Source` to `found.sources` for each example, reading as little as possible.

        Args:
            source: One entry of `preprocess.source`. An archive or a URL is a local path by now.
            files: Every file below the source, in a fixed order.
            found: Takes the examples, and the files that cannot be used.
        """

    def discover_python(self, run: Callable[[], Discovery]) -> Discovery:
        """The examples of a Python source. `run` calls the user's code, and gives a `SpooledSource` for each."""
        raise ConfigError(
            f"`preprocess.source.examples` gives speech or plain arrays, not {self.kind} data; give files"
        )

    def finish_source(self, source: SourceSettings, found: Discovery, transforms: Transforms) -> None:  # noqa: B027
        """Check or adjust the examples of one source, once they have all their labels."""

    def quick_digest(self, source: SourceSettings) -> str | None:
        """A digest of the source's files, where `discover` is too slow to tell whether a dataset is stale."""
        return None

    def unify_sources(self, found: Discovery) -> None:  # noqa: B027
        """Give the examples of all sources the same columns, and reject those that cannot have them."""

    def split(self, sources: list[Source], rules: Splits | None, earlier: Cuts) -> tuple[list[Source], Cuts]:
        """The examples, each with its split, and the boundaries between the splits.

        `earlier` are the boundaries of the published dataset. Keeping them moves no example to another split.
        """
        splits, cuts = assign_splits(sources, rules, earlier)
        return [replace(source, split=split) for source, split in zip(sources, splits, strict=True)], cuts

    @abstractmethod
    def read(self, source: Source) -> Any:
        """Read the source's file, once for all examples of its `unit`. Raise BadFile to reject them."""

    @abstractmethod
    def convert(self, source: Source, content: Any, transforms: Transforms) -> Converted:
        """Make the example to store. Raise BadFile to reject it.

        Args:
            source: The example, as it was discovered.
            content: What `read` returned.
            transforms: Runs the user's `preprocess.transforms` on a dict that has the example's `id`. Call it at
                the point where the data is in the form that users should see.
        """

    def fit(self, data: FitInput) -> Fit:
        """Learn what the pipeline needs from the whole dataset. By default, nothing."""
        return Fit()


def add_totals(running: Totals, more: Totals) -> None:
    for name, values in more.items():
        running[name] = running.get(name, 0.0) + values
