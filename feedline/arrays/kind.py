"""Plain arrays as a `feedline.kind.Kind`."""

from typing import TYPE_CHECKING, Any

from feedline.arrays.collator import ArraysFeed, shapes_of
from feedline.batch import Batch
from feedline.config.schema import PipelineSettings
from feedline.errors import ConfigError
from feedline.plan.plan import Rank
from feedline.store.reader import Store

if TYPE_CHECKING:
    from feedline.utils.preview import Strip


def read_example(store: Store, row: int) -> dict[str, Any]:
    texts = {name: store.index.value(name, row) for name in store.manifest.fitted["texts"]}
    return texts | {name: store.read(name, row) for name in store.manifest.arrays}


def describe(store: Store) -> dict[str, Any]:
    facts: dict[str, Any] = dict.fromkeys(store.manifest.fitted["texts"], "text")
    for name, dtype in store.manifest.arrays.items():
        axes = (dict.fromkeys([sizes.min(), sizes.max()]) for sizes in shapes_of(store, name).T)
        facts[name] = f"{dtype} [{', '.join(' to '.join(map(str, axis)) for axis in axes)}]"
    return facts


def prepare_mixture(store: Store) -> None:
    store.require_alike("texts", lambda manifest: manifest.fitted["texts"])
    store.require_alike("numbers of axes", lambda manifest: manifest.fitted["axes"])


def open_feed(store: Store, settings: PipelineSettings, split: str, rank: Rank) -> ArraysFeed:
    return ArraysFeed(store, settings, split, rank)


def illustrate(store: Store, batch: Batch, slot: int) -> "Strip":
    raise ConfigError(f"{store.folder} holds plain arrays, which have no picture. Leave --preview out.")
