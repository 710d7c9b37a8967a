"""The examples that a pipeline serves, and the plan that its settings make of them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from feedline.config.pipeline import PipelineSettings
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.plan.buckets import BatchLimit
from feedline.plan.groups import GroupOrder
from feedline.plan.order import Numbers
from feedline.plan.plan import Order, Plan, Rank
from feedline.store.reader import Store

SettingsT = TypeVar("SettingsT", bound=PipelineSettings)


@dataclass(frozen=True)
class Split(Generic[SettingsT]):
    """One split of a dataset, as one rank is to serve it."""

    store: Store
    settings: SettingsT
    name: str
    rank: Rank
    weights: list[float]
    """Of the datasets in the store."""

    @property
    def is_train(self) -> bool:
        return self.name == TRAIN

    @cached_property
    def rows(self) -> Numbers:
        """Its rows of the dataset, ascending."""
        return self.store.rows_of(self.name)

    def plan(
        self,
        items: Numbers,
        lengths: Numbers | None = None,
        *,
        dataset_rows: Callable[[Numbers], Numbers] = lambda items: items,
        length_per_second: float = 1,
    ) -> Plan:
        """Batch the items, in buckets if they have `lengths`. `dataset_rows` gives the example behind each."""
        settings = self.settings
        order = Order(settings.seed, settings.shuffle, settings.shortest_first) if self.is_train else Order()
        limit = BatchLimit(settings.batch.size, settings.batch.seconds, length_per_second)
        if lengths is None:
            plan = Plan.of(items, np.ones_like(items), limit, 1, order, self.rank)
        else:
            plan = Plan.of(items, lengths, limit, settings.batch.buckets, order, self.rank)
        if self.is_train and (len(self.weights) > 1 or settings.shuffle_window):
            return self._grouped(plan, dataset_rows)
        return plan

    def _grouped(self, plan: Plan, dataset_rows: Callable[[Numbers], Numbers]) -> Plan:
        """Mix by dataset, and with a window shuffle by shard."""
        store = self.store
        window = self.settings.shuffle_window
        shards = [store.index.numbers("shard")[dataset_rows(each.members)].astype(np.int32) for each in plan.buckets]
        datasets = store.dataset_of_shard
        served = {number for own in shards for number in np.flatnonzero(np.bincount(datasets[own])).tolist()}
        if idle := [folder for number, folder in enumerate(store.folders) if number not in served]:
            raise ConfigError(f"`pipeline.mix`: {idle[0]} has no example to train on. Remove it, or check its splits.")
        weights = self.weights if len(self.weights) > 1 else None
        if weights:
            plan = plan.with_settings({"mix": [round(weight / sum(weights), 9) for weight in weights]})
        if not window:
            groups = [datasets[own] for own in shards]
            order = GroupOrder(plan.buckets, groups, np.arange(len(store.folders)), weights, None, plan.order.seed)
            return plan.with_groups(order)
        # This order depends on which examples share a shard.
        layout = hashlib.sha256(b"".join(own.tobytes() for own in shards)).hexdigest()[:16]
        order = GroupOrder(plan.buckets, shards, datasets, weights, window, plan.order.seed)
        return plan.with_settings({"shuffle_window": window, "shards": layout}).with_groups(order)
