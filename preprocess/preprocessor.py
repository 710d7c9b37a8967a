"""What a kind of data tells the job: which examples there are, how to convert one, and what to fit to them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.config.splits import Splits
from feedline.errors import ConfigError
from feedline.preprocess.output.splits import Cuts, assign_splits
from feedline.preprocess.sources.discovery import Discovery, Unread
from feedline.preprocess.sources.fields import RESERVED_NAMES, FieldValues
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.leftovers import general_advice
from feedline.preprocess.sources.python_source import RunPython
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.transforms import Transforms
from feedline.runtime.user_functions import functions_of
from feedline.store.example import Example
from feedline.store.manifest import Manifest
from feedline.utils.url import Location

Totals = dict[str, NDArray[np.float64]]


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
    summaries: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Small arrays that only the index holds, as `summary:NAME`. A shard from before one of them stays usable."""
    changed_fields: FieldValues = field(default_factory=dict)
    """What the user's transforms made of the example's fields. The job fills this in."""


class FitInput(NamedTuple):
    """What is known of a dataset once all its examples are in shards."""

    table: Any
    """The index: an Arrow table with a row for each example. Read a large column through `in_batches`."""
    is_train: NDArray[np.bool_]
    totals: Totals
    earlier: dict[str, Any]
    """What the published dataset has fitted. Keep it wherever it still applies, so that trained models stay valid."""
    notes: Collection[str] = ()
    """Those of all examples."""


@dataclass
class Fit:
    """What is learned from a whole dataset, such as a vocabulary or a mean."""

    fitted: dict[str, Any] = field(default_factory=dict)
    """Stored in the manifest, as JSON."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Further index columns, as Arrow arrays."""
    notes: dict[str, int] = field(default_factory=dict)


ReadAll = Callable[["Preprocessor", SourceTable], list[Example]]
"""Runs a preprocessor on sources, in the workers, and stores nothing. Bad files are passed over."""


class Preprocessor(ABC):
    """The offline half of a kind of data.

    A subclass sets `kind` and writes `discover`, `read` and `convert`. The rest is optional. The methods stand in the
    order in which a job calls them. The object is pickled for the worker processes, where `read` and `convert` run.
    """

    kind: str
    needs_workers = True
    """False if converting is quick, and calls nothing that could crash or hang."""
    reads_globs = False
    """Whether a source's `path` may be a glob or a brace range, whose files `discover` then gets."""
    id_labels: tuple[str, ...] = ("speaker", "subject")
    """The names in `id_pattern` that become labels, which shards hold. Any other name becomes a field."""
    transform_keys: tuple[str, ...] = ()
    """The kind's own keys in what the user's transforms return, of which the first is required. The rest are fields."""
    own_names: tuple[str, ...] = ()
    """The keys of its examples, which no field may have as its name."""
    summary_names: tuple[str, ...] = ()
    """Keys of `Converted.summaries`. `--refit` converts the shards that lack one again."""
    surveys = False
    """Whether a setting depends on the data, so that the job must call `survey`."""
    format_version = 1
    """The oldest that has all that it stores, so that earlier releases open whatever they can. `fit` may raise it."""
    kind_by_suffix: Mapping[str, str] = {}
    """The kind of data that files with each suffix hold. The job fills this in."""

    def __init__(self, settings: PreprocessSettings) -> None:
        self.reserved_names = (*RESERVED_NAMES, *self.own_names)
        functions = functions_of(settings.transforms)
        self.transforms = Transforms(functions, self.transform_keys, self.is_field, self.reserved_names)
        self.shard_settings: dict[str, Any] = {}
        """The settings that decide the bytes of a shard. Shards made under others are not reused."""

    @abstractmethod
    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        """Add a `Source` to `found.sources` for each example, reading as little as possible.

        Args:
            source: One entry of `preprocess.source`. An archive or a URL is a local path by now.
            files: Every file below the source, in a fixed order.
            found: Takes the examples, and the files that cannot be used.
        """

    def discover_python(self, source: SourceSettings, run: RunPython, found: Discovery) -> None:
        """Add the examples of a Python source to `found`, by calling `run` with a function that makes a `Source`."""
        raise ConfigError(f"`preprocess.source.examples` cannot give {self.kind} data; give files")

    def advise_on_unread(self, files: list[Path], source: SourceSettings, found: Discovery) -> Unread | None:
        """Which setting would use files that `discover` left without a word. None if they are clutter.

        Args:
            files: Some that have the same extension, and lie equally deep in one top folder of the source.
            source: As for `discover`.
            found: What `discover` found in it. There may be thousands of calls, so do not go through it all in each.
        """
        return general_advice(files, self.kind, self.kind_by_suffix)

    def finish_source(self, source: SourceSettings, found: Discovery, transforms: Transforms) -> None:  # noqa: B027
        """Check or adjust the examples of one source, once they have all their labels."""

    def quick_digest(self, source: SourceSettings) -> str | None:
        """A digest of the source's files, where `discover` is too slow to tell whether a dataset is stale."""
        return None

    def unify_sources(self, found: Discovery) -> None:  # noqa: B027
        """Give the examples of all sources the same columns, and reject those that cannot have them."""

    def split(self, sources: SourceTable, rules: Splits | None, earlier: Cuts) -> tuple[SourceTable, Cuts]:
        """The examples, each with its split, and the boundaries between the splits.

        `earlier` are the boundaries of the published dataset. Keeping them moves no example to another split.
        """
        return assign_splits(sources, rules, earlier)

    def survey(self, sources: SourceTable, earlier: Manifest | None, read_all: ReadAll) -> None:  # noqa: B027
        """Settle the settings that depend on the data, before any example is converted.

        Args:
            sources: All examples, with their splits.
            earlier: The published dataset. Keep what it has settled, or all its shards must be made again.
            read_all: Reads examples.
        """

    def get_state(self) -> dict[str, Any]:
        """What `convert` needs of all that listing has settled, as JSON can hold it. Parts share one listing."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes the place of the methods above, in a part that does not list the sources itself."""

    def describe(self, source: Source) -> dict[str, Any]:
        """What a dry run shows of an example beside its id, files, labels and fields, as values that JSON can hold."""
        return {}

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

    def listed_fields(self, source: Source) -> FieldValues:
        """The fields that the user's transforms find among an example's keys. They can look up the others."""
        return source.fields

    @classmethod
    def is_field(cls, key: str, value: Any) -> bool:
        """Whether something that a transform returns is a field, and not the kind's own to store."""
        return key not in cls.transform_keys

    def fields_in_shard(self, shard: Location, rows: Any, dtypes: dict[str, str]) -> dict[str, FieldValues]:
        """By id, the fields that transforms gave the examples of a shard whose receipt is from before fields."""
        return {}

    def fit(self, data: FitInput) -> Fit:
        """Learn what the pipeline needs from the whole dataset. By default, nothing."""
        return Fit()

    def advise_on_size(self, source_bytes: int, shard_bytes: int) -> str | None:
        """A line for the summary, if a setting would make the shards much smaller."""
        return None


def add_totals(running: Totals, more: Totals) -> None:
    for name, values in more.items():
        running[name] = running.get(name, 0.0) + values
