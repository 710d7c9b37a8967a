"""`Kind`: all that one kind of data supplies, offline and at run time. This is the only registry of kinds.

Loading a config imports every kind, so a built-in one names its heavy parts with `imported`.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.errors import ConfigError, DataError

if TYPE_CHECKING:
    from feedline.batch import Batch, Collator, GraphDecoder, Ops
    from feedline.config.pipeline import AugmentStep, PipelineSettings
    from feedline.config.schema import PreprocessSettings
    from feedline.config.source import SourceSettings
    from feedline.plan.split import Split
    from feedline.preprocess.preprocessor import Preprocessor
    from feedline.preprocess.sources.file_list import FileList
    from feedline.store.reader import Store
    from feedline.utils.preview import Strip

_BUILT_IN = ("speech", "volume", "series", "arrays")
_registered: dict[str, Kind] = {}


class Kind(ABC):
    """A kind of data, such as speech. Only `name`, `preprocessor` and `collator` have no default."""

    name: str
    """The value of `preprocess.kind`, and what a dataset's manifest calls it."""

    preprocess_settings: type[PreprocessSettings] | None = None
    """A subclass that adds this kind's keys to `preprocess`."""
    pipeline_settings: type[PipelineSettings] | None = None
    """A subclass that adds its keys to `pipeline`."""
    augment_step: type[AugmentStep] | None = None
    """A subclass that adds its steps to `pipeline.augment`."""
    pipeline_options: tuple[str, ...] = ()
    """What it supports of the shared settings that not every kind does, such as `dtype: float16`."""
    identifying_keys: tuple[str, ...] = ()
    """Keys of `preprocess.source` or `pipeline` whose use chooses this kind, as its `preprocess` keys do."""
    fold_by: str = "id"
    """The field whose examples stay in one fold, unless the config or the stored splits name one."""

    readable_files: str | None = None
    """What detection looks for, in words, for the error when it finds nothing."""
    layouts: Collection[str] = ()
    """Its values of `preprocess.source.layout`."""
    suffixes: tuple[str, ...] = ()
    """Of its data files. A file behind a URL that mentions one is taken for a list of examples."""
    self_contained_suffixes: tuple[str, ...] = ()
    """Of the files that need not be opened to list the examples, and so are downloaded only to be converted."""

    def find_data_file(self, files: FileList) -> Path | None:
        """A file whose name alone shows that a source holds this kind of data."""
        return None

    def recognizes(self, source: SourceSettings, files: FileList) -> bool:
        """Asked of each kind in turn when no file name decides it. This may look inside the files."""
        return False

    @abstractmethod
    def preprocessor(self, settings: Any) -> Preprocessor:
        """What finds and converts examples. `settings` is the config's `preprocess` section."""

    @abstractmethod
    def collator(self, split: Split[Any]) -> Collator:
        """What makes the batches of one split."""

    def graph_decoder(self, collator: Any, ops: Ops) -> GraphDecoder:
        """What makes the same batches inside a TensorFlow graph, for `as_tf(in_graph=True)`."""
        raise ConfigError(f"in_graph=True cannot serve {self.name} data. Leave in_graph out.")

    def read_example(self, store: Store, row: int) -> dict[str, Any]:
        """What `dataset[row]` holds beside the id, the split and the fields."""
        return {name: store.read(name, row) for name in store.manifest.arrays}

    def describe(self, store: Store) -> dict[str, Any]:
        """Facts for `feedline inspect`."""
        return {}

    def prepare_mixture(self, store: Store) -> None:  # noqa: B027
        """Check that the store's datasets can share a batch, and bring the others in line with the first."""

    def preview(self, store: Store, batch: Batch, slot: int) -> Strip:
        """A picture of one row of a batch, for `feedline inspect --preview`."""
        raise ConfigError(f"{store.folder} holds {self.name} data, which has no picture. Leave --preview out.")


def register(kind: Kind) -> None:
    """Add a kind to the built-in ones."""
    _registered[kind.name] = kind


def all_kinds() -> dict[str, Kind]:
    return {name: importlib.import_module(f"feedline.{name}.kind").KIND for name in _BUILT_IN} | _registered


def kind_of(store: Store) -> Kind:
    name = store.manifest.kind
    if name not in all_kinds():
        raise DataError(f"{store.folder} holds {name!r} data, which this feedline cannot read. Upgrade feedline.")
    return all_kinds()[name]
