"""The examples that a pipeline serves, and the plan that its settings make of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.config.fields import FoldSettings
from feedline.config.pipeline import PipelineSettings
from feedline.config.splits import TRAIN, VALIDATION
from feedline.errors import ConfigError
from feedline.plan.buckets import BatchLimit
from feedline.plan.folds import assign_folds
from feedline.plan.grouping import balanced, digest_of, mixed
from feedline.plan.order import Numbers
from feedline.plan.plan import Order, Plan, Rank
from feedline.plan.sharding import with_shard_groups
from feedline.plan.where import filter_rows
from feedline.store.fields import Field
from feedline.store.reader import Store
from feedline.utils.formatting import counted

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
    fold_by: str = "id"
    """As in `Kind.fold_by`."""

    @property
    def is_train(self) -> bool:
        return self.name == TRAIN

    @cached_property
    def rows(self) -> Numbers:
        """Its rows of the dataset, ascending, after `where` and `fold`."""
        return self._in_fold(self._filtered, self._fold) if self._fold else self._filtered

    def field(self, name: str, key: str, rows: Numbers) -> Field:
        """A field that all these rows must have, because the config's `key` uses it."""
        field = self.store.fields.get(name, f"`pipeline.{key}`")
        if len(lacking := rows[~field.present[rows]]):
            way_out = f"leave them out with `pipeline.where: {{{name}: {{missing: false}}}}`"
            if len(lacking) == len(rows):
                way_out = f"serve {self.name} without it in `pipeline.{key}`"
            raise ConfigError(
                f"{self.store.folder}: `pipeline.{key}` needs {name!r}, which is missing in {len(lacking):,} of "
                f"{len(rows):,} examples, such as {self.store.index.value('id', int(lacking[0]))!r}. Fill it in and "
                f"preprocess again, or {way_out}."
            )
        return field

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
        # Evaluation must see every example.
        last = "short" if settings.batch.last == "drop" and not self.is_train else settings.batch.last
        batch = settings.batch
        limit = BatchLimit(batch.size, batch.seconds, length_per_second, last, batch.quadratic_seconds)
        buckets = 1 if lengths is None else batch.buckets
        lengths = np.ones_like(items) if lengths is None else lengths
        plan = Plan.of(items, lengths, limit, buckets, order, self.rank)
        # Groups of shards each have a window of their own.
        window = None if settings.shard_groups else settings.shuffle_window
        if self.is_train and (len(self.weights) > 1 or window or settings.balance):
            plan = self._grouped(plan, [dataset_rows(bucket.members) for bucket in plan.buckets], window)
        if not plan.steps:
            raise ConfigError(
                f"{self.store.folder}: {self.name} cannot fill one batch, so `pipeline.batch.last: drop` leaves "
                "nothing. Lower `batch.size`, or use `last: pad`."
            )
        if self.is_train and settings.shard_groups:
            shards = self.store.index.numbers("shard")[dataset_rows(items)].astype(np.int32)
            datasets = self.store.dataset_of_shard
            plan = with_shard_groups(
                plan, items, lengths, shards, datasets, settings.shard_groups, settings.shuffle_window
            )
        return self._with_selection(plan)

    @property
    def _fold(self) -> FoldSettings | None:
        return self.settings.fold if self.name in (TRAIN, VALIDATION) else None

    @property
    def _stored_splits(self) -> list[str]:
        pooled = [name for name in (TRAIN, VALIDATION) if name in self.store.manifest.splits]
        return pooled if self._fold and pooled else [self.name]

    @cached_property
    def _pool(self) -> Numbers:
        return self.store.rows_of(*self._stored_splits)

    @cached_property
    def _filtered(self) -> Numbers:
        return filter_rows(self.store, self._pool, self.settings.where, " and ".join(self._stored_splits))

    def _in_fold(self, rows: Numbers, fold: FoldSettings) -> Numbers:
        stored_by = (self.store.manifest.settings.get("splits") or {}).get("by")
        fields = self.store.fields
        by = fold.by or (stored_by if stored_by in fields.names else self.fold_by)
        if not fold.by and (chosen := self.store.manifest.split_by) and chosen in fields.names:
            # The config did not ask for this field, so an example may lack it, and is then a group of its own.
            by = chosen
            field = fields.get(by, "`pipeline.fold`")
            known = np.unique(field.values[rows], return_inverse=True)[1]
            groups = np.unique(np.where(field.present[rows], known, -1 - rows), return_inverse=True)[1]
        else:
            groups = np.arange(len(rows)) if by == "id" else self._numbered(by, "fold.by", rows)
        classes = self._numbered(fold.stratify, "fold.stratify", rows) if fold.stratify else np.zeros_like(rows)
        if (count := int(groups.max()) + 1) < fold.count:
            raise ConfigError(
                f"{self.store.folder}: {counted(count, 'value')} of {by!r} cannot fill {fold.count} folds. "
                "Lower `pipeline.fold.count`, or change `by`."
            )
        held_out: NDArray[np.bool_] = assign_folds(groups, classes, fold.count) == fold.index
        return rows[~held_out if self.is_train else held_out]

    def _classes(self, name: str, key: str, rows: Numbers) -> Field:
        field = self.field(name, key, rows)
        # A table may write whole numbers as 1.0.
        if field.values.ndim > 1 or (field.type == "float" and (field.values[rows] % 1).any()):
            raise ConfigError(
                f"{self.store.folder}: `pipeline.{key}` needs classes, and {name!r} holds {field.type} values. "
                "Use a field of text or whole numbers."
            )
        return field

    def _numbered(self, name: str, key: str, rows: Numbers) -> Numbers:
        """Each row's class, numbered from 0 with no number unused."""
        return np.unique(self._classes(name, key, rows).values[rows], return_inverse=True)[1]

    def _grouped(self, plan: Plan, rows: list[Numbers], window: int | None) -> Plan:
        store = self.store
        if len(self.weights) > 1:
            shards = store.index.numbers("shard")
            served = {number for own in rows for number in np.unique(store.dataset_of_shard[shards[own]]).tolist()}
            if idle := [folder for number, folder in enumerate(store.folders) if number not in served]:
                raise ConfigError(
                    f"`pipeline.mix`: {idle[0]} has no example to train on. Remove it, or check its splits and filters."
                )
            plan = plan.with_settings({"mix": [round(weight / sum(self.weights), 9) for weight in self.weights]})
        if name := self.settings.balance:
            return balanced(plan, store, rows, self.weights, self._classes(name, "balance", self.rows))
        return mixed(plan, store, rows, self.weights, window)

    def _with_selection(self, plan: Plan) -> Plan:
        """Fields are no part of a dataset's fingerprint, so a state has to hold which examples they chose."""
        if self._fold:
            plan = plan.with_settings({"fold": f"{self._fold.index} of {self._fold.count}"})
        if self._fold or self.settings.where:
            plan = plan.with_settings({"the examples that `where` and `fold` choose": digest_of([self.rows])})
        left_out = {"by `where`": len(self._pool) - len(self._filtered)}
        if plan.limit.last == "drop":
            offered = plan.groups.served.sum() if plan.groups else sum(len(each.members) for each in plan.buckets)
            left_out["in each epoch by `batch.last`"] = int(offered) - plan.count
        left_out = {cause: count for cause, count in left_out.items() if count}
        return plan.with_facts({"left_out": left_out}) if left_out else plan
