"""From a config to its open store and feeds, for the builder and the commands."""

from feedline.batch import Feed
from feedline.config.schema import Config
from feedline.kind import kind_of
from feedline.plan.plan import Rank
from feedline.runtime.shard_use import group_by_storage
from feedline.runtime.transforms import with_transforms
from feedline.store.reader import Store


def open_store(config: Config) -> Store:
    store = Store(*config.weights(), storage=config.storage)
    if len(store.folders) > 1:
        kind_of(store).prepare_mixture(store)
    return store


def open_feed(store: Store, config: Config, split: str, rank: Rank) -> Feed:
    feed = kind_of(store).open_feed(store, config.pipeline, split, rank)
    group_by_storage(feed, config, split)
    store.index.release_pages()
    return with_transforms(feed, config.pipeline.transforms, split)
