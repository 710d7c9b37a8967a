"""The kinds of data. Each is a module that has the functions of `Kind`."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

from feedline.config.schema import PipelineSettings
from feedline.errors import DataError
from feedline.store.reader import Store

if TYPE_CHECKING:
    from feedline.batch import Batch, Feed
    from feedline.plan.plan import Rank
    from feedline.utils.preview import Strip

_MODULES = {name: f"feedline.{name}.kind" for name in ("speech", "volume", "series", "arrays")}


class Kind(Protocol):
    def read_example(self, store: Store, row: int) -> dict[str, Any]: ...

    def describe(self, store: Store) -> dict[str, Any]:
        """Facts for `feedline inspect`."""

    def prepare_mixture(self, store: Store) -> None:
        """Check that the store's datasets can share a batch, and bring the others in line with the first."""

    def open_feed(self, store: Store, settings: PipelineSettings, split: str, rank: "Rank") -> "Feed": ...

    def illustrate(self, store: Store, batch: "Batch", slot: int) -> "Strip":
        """One row of a batch, for `feedline inspect --preview`."""


def kind_of(store: Store) -> Kind:
    name = store.manifest.kind
    if name not in _MODULES:
        raise DataError(f"{store.folder} holds {name!r} data, which this feedline cannot read. Upgrade feedline.")
    return cast(Kind, importlib.import_module(_MODULES[name]))
