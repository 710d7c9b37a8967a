"""Runs `pipeline.transforms` on the batches of any kind of data."""

import copy
import threading
from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage, common_specs
from feedline.config.code import RunTimeTransform
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.runtime.stalls import running_transforms
from feedline.runtime.user_functions import Function, TransformError, Values, ValuesWithFields, functions_of
from feedline.runtime.wrapper import CollatorWrapper

_ROWS_TRIED = 2
_IDS_SHOWN = 8

Specs = dict[str, ArraySpec]


def with_transforms(collator: Collator, transforms: list[RunTimeTransform], *, is_train: bool) -> Collator:
    for number, (transform, function) in enumerate(zip(transforms, functions_of(transforms), strict=True)):
        if is_train or not transform.train_only:
            function.check()
            wrapper = _PerBatch if transform.per == "batch" else _PerExample
            collator = wrapper(collator, function, transform.inputs, number, is_train)
    return collator


class _Transformed(CollatorWrapper):
    """Frameworks need every shape before the first batch, so the function is tried once on each bucket."""

    not_in_graph = ("pipeline.transforms",)

    def __init__(
        self, inner: Collator, function: Function, inputs: list[str] | None, number: int, is_train: bool
    ) -> None:
        super().__init__(inner)
        self._function = function
        self._number = number
        self._is_train = is_train
        self._to_device = False
        if unknown := [key for key in inputs or () if key not in inner.specs[0]]:
            raise ConfigError(
                f"`pipeline.transforms`: the `inputs` of `{function.name}` name {unknown[0]!r}, which batches lack. "
                f"Choose among: {', '.join(inner.specs[0])}."
            )
        # An array and its lengths go together.
        pairs = [pair for pair in inner.padded.items() if set(pair) & set(inputs or ())]
        self._inputs = [key for key in inner.specs[0] if not inputs or key in set(inputs).union(*pairs)]
        self._padded = {key: lengths for key, lengths in inner.padded.items() if key in self._inputs}
        """Of the function's own outputs, once it has been tried."""
        self._shared = {lengths: key for key, lengths in self._passing(inner.padded).items() if lengths in self._inputs}
        """The lengths that the function is given, each with an array that needs them and that it is not given."""
        self._specs = self._try()
        for lengths in self._shared.keys() - self._specs[0].keys():
            raise self._shared_lengths_error(lengths, "returned no array with")
        self.padded = self._passing(inner.padded) | self._padded
        self._wrap(inner)
        self.trimmed = {key: lengths for key, lengths in inner.trimmed.items() if self.padded.get(key) == lengths}
        if clashes := self._passing(inner.specs[0]).keys() & self._specs[0].keys():
            raise self._error(f"returned {min(clashes)!r}, which the batch already has; add it to `inputs`")

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self.inner.collate(indices, allocate, enter)
        enter(self._function.stage)
        return self._apply(indices, batch, allocate) | self._passing(batch)

    def for_device(self, *, spectrograms: bool) -> Collator:
        """The device stage can follow the function, unless the function uses one of the stage's keys."""
        result = copy.copy(self)
        result._to_device = True
        compact = self.inner.for_device(spectrograms=spectrograms)
        if not (compact.device_stage and {*self._inputs, *self._specs[0]} & set(compact.device_stage.inputs)):
            result._wrap(compact)
        return result

    @abstractmethod
    def _try(self) -> list[Specs]:
        """What the function gives, for each bucket."""

    @abstractmethod
    def _apply(self, indices: BatchIndices, batch: Batch, allocate: Allocate) -> Batch: ...

    def _wrap(self, inner: Collator) -> None:
        self.inner = inner
        self.device_stage = inner.device_stage
        self.specs = [own | self._passing(specs) for own, specs in zip(self._specs, inner.specs, strict=True)]

    def _keep_filler(self, batch: Batch, out: Batch, is_filler: NDArray[np.bool_]) -> None:
        """In a pretrained model's inputs, a filler row holds just what leaves the loss as it is."""
        for key in self.trimmed.keys() & out.keys():
            if out[key].shape == batch[key].shape:
                out[key][is_filler] = batch[key][is_filler]

    def _shared_lengths_error(self, lengths: str, did: str) -> Exception:
        other = self._shared[lengths]
        return self._error(
            f"{did} {lengths!r}, which {other!r} shares; add {other!r} to `inputs`, and treat both alike"
        )

    def _passing(self, by_key: Any) -> dict[str, Any]:
        """What the function is not given."""
        return {key: value for key, value in by_key.items() if key not in self._inputs}

    def _trial(self, number: int, most_rows: int) -> tuple[BatchIndices, Batch]:
        """A batch of the bucket's first members."""
        bucket = self.plan.buckets[number]
        members = bucket.members[: min(bucket.rows, most_rows)]
        items = np.pad(members, (0, bucket.rows - len(members)), constant_values=-1)
        indices = BatchIndices(0, number, items, len(members))
        with self.store.holding(self.dataset_rows(items)):
            return indices, self.inner.collate(indices, lambda spec: np.empty(*spec), lambda stage: None)

    def _call(self, values: Values, subject: str, epoch: int, item: int, ignored: tuple[str, ...]) -> Batch:
        """`subject` names the example or batch in errors."""
        # Other splits are the same in every loop.
        seed = [self.plan.order.seed, epoch if self._is_train else 0, self._number, item + 1]
        thread = threading.get_ident()
        running_transforms[thread] = (self._function.stage, subject)
        try:
            result = self._function(values, subject, partial(np.random.default_rng, seed))
        finally:
            running_transforms.pop(thread, None)
        if result is None:
            raise self._error(f"returned None for {subject}; return the dict. Only an offline transform can drop one")
        return {key: self._array(value, key, subject) for key, value in result.items() if key not in ignored}

    def _array(self, value: Any, key: str, subject: str) -> NDArray[Any]:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.empty(0, object)
        if array.dtype.kind not in "biuf" or key in common_specs(0):
            raise self._error(
                f"gave {subject} a {type(value).__name__} as {key!r}; return numbers, under a name of your own"
            )
        return array

    def _dtype(self, key: str, array: NDArray[Any]) -> np.dtype[Any]:
        """NumPy widens to float64 at the least excuse, and no model wants that."""
        before = self.inner.specs[0].get(key)
        if array.dtype != np.float64:
            return array.dtype
        return before.dtype if before and before.dtype.kind == "f" else np.dtype(np.float32)

    def _error(self, cause: str) -> TransformError:
        return TransformError(f"`{self._function.name}` {cause}.")


class _Trial(NamedTuple):
    lengths: dict[str, int]
    """Of the padded arrays that the function was given."""
    result: Batch


class _PerExample(_Transformed):
    def _try(self) -> list[Specs]:
        trials = []
        for number in range(len(self.plan.buckets)):
            indices, batch = self._trial(number, _ROWS_TRIED)
            for slot, row in enumerate(self.dataset_rows(indices.items)[: indices.global_count].tolist()):
                lengths = {key: batch[name][slot] for key, name in self._padded.items()}
                trials.append(_Trial(lengths, self._run(indices, batch, slot, row)[1]))
        first = trials[0].result
        self._keys = set(first)
        widths = {key: self._padded_like(key, trials) for key in first}
        self._padded = {key: self.inner.padded.get(key, f"{key}_lengths") for key in first if widths[key]}
        specs = []
        for inner, bucket in zip(self.inner.specs, self.plan.buckets, strict=True):
            own = {}
            for key, array in first.items():
                like = widths[key]
                shape = (inner[like].shape[1], *array.shape[1:]) if like else array.shape
                own[key] = ArraySpec((bucket.rows, *shape), self._dtype(key, array))
            specs.append(own | dict.fromkeys(self._padded.values(), ArraySpec((bucket.rows,), np.dtype(np.int32))))
        return specs

    def _padded_like(self, key: str, trials: list[_Trial]) -> str | None:
        """The padded input whose width this output gets: itself, or one that is as long in every trial."""

        def as_long(other: str, trial: _Trial) -> bool:
            length = np.shape(trial.result.get(other, 0))[:1] or (trial.lengths[other],)
            return key in trial.result and trial.result[key].shape[:1] == length

        if key in self._padded and trials[0].result[key].ndim:
            return key
        return next((other for other in self._padded if all(as_long(other, trial) for trial in trials)), None)

    def _apply(self, indices: BatchIndices, batch: Batch, allocate: Allocate) -> Batch:
        out = {}
        for key, spec in self._specs[indices.bucket].items():
            out[key] = allocate(spec) if len(spec.shape) > 1 and all(spec.shape) else np.empty(*spec)
            # As filler rows have it.
            out[key][...] = batch.get(key, 1) if key in self._padded.values() else self.pad_values.get(key, 0)
        rows = self.dataset_rows(indices.items)
        self._keep_filler(batch, out, rows < 0)
        for slot, row in enumerate(rows[rows >= 0].tolist()):
            subject, result = self._run(indices, batch, slot, row)
            if result.keys() != self._keys:
                raise self._error(
                    f"gave {subject} the keys {sorted(result)}, and others {sorted(self._keys)}; give all the same"
                )
            self._check_shared_lengths(result, batch, slot, subject)
            for key, array in result.items():
                target = out[key][slot, ...]
                if key in self._padded and array.ndim:
                    target = target[: len(array)]
                    out[self._padded[key]][slot] = len(array)
                if array.shape != target.shape or not np.can_cast(array.dtype, target.dtype, "same_kind"):
                    raise self._error(
                        f"gave {subject} a {key!r} of {array.dtype} {list(array.shape)}, and its batch has room for "
                        f"{target.dtype} {list(out[key].shape[1:])}; keep types and shapes, and lengthen nothing"
                    )
                target[...] = array
        return out

    def _check_shared_lengths(self, result: Batch, batch: Batch, slot: int, subject: str) -> None:
        first_with: dict[str, str] = {}
        for key, lengths in self._padded.items():
            if lengths in self._shared and result[key].shape[:1] != (batch[lengths][slot],):
                raise self._shared_lengths_error(lengths, "changed")
            other = first_with.setdefault(lengths, key)
            if result[key].shape[:1] != result[other].shape[:1]:
                raise self._error(
                    f"gave {subject} a {key!r} of another length than its {other!r}, and they share {lengths!r}; "
                    "shorten both alike"
                )

    def _run(self, indices: BatchIndices, batch: Batch, slot: int, row: int) -> tuple[str, Batch]:
        padded = self.inner.padded
        example: Values = {"id": self.store.index.value("id", row)}
        for key in self._inputs:
            if key not in padded.values():
                example[key] = batch[key][slot, : batch[padded[key]][slot]] if key in padded else batch[key][slot, ...]
        subject = f"example {example['id']!r}"
        example = ValuesWithFields(example, lambda name: self.store.fields.of_row(row)[name])
        return subject, self._call(example, subject, indices.epoch, int(indices.items[slot]), ("id",))


class _PerBatch(_Transformed):
    def _try(self) -> list[Specs]:
        results = [self._run(*self._trial(number, bucket.rows))[1] for number, bucket in enumerate(self.plan.buckets)]
        self._padded = {key: lengths for key, lengths in self._padded.items() if {key, lengths} <= results[0].keys()}
        if any(result.keys() != results[0].keys() for result in results):
            raise self._error("gives some batches other keys than the rest; give all the same")
        dtypes = {key: self._dtype(key, array) for key, array in results[0].items()}
        return [{key: ArraySpec(result[key].shape, dtype) for key, dtype in dtypes.items()} for result in results]

    def _apply(self, indices: BatchIndices, batch: Batch, allocate: Allocate) -> Batch:
        specs = self._specs[indices.bucket]
        if indices.items[0] < 0:
            blank = {key: np.full(spec.shape, self.pad_values.get(key, 0), spec.dtype) for key, spec in specs.items()}
            self._keep_filler(batch, blank, indices.items < 0)
            return blank | {lengths: batch[lengths] for lengths in self._padded.values()}
        shared = {lengths: batch[lengths].copy() for lengths in self._shared}
        subject, result = self._run(indices, batch)
        for lengths, before in shared.items():
            if not np.array_equal(result.get(lengths, before), before):
                raise self._shared_lengths_error(lengths, "changed")
        for key in specs | result:
            if key not in specs or key not in result or result[key].shape != specs[key].shape:
                raise self._error(
                    f"changed the shape of {key!r} for {subject}; it must depend on the batch's shape alone"
                )
        out = {key: np.require(result[key], spec.dtype, ["C", "W"]) for key, spec in specs.items()}
        for key, array in out.items():
            # A device copies fastest from the pool, whose buffers its backend may have pinned.
            if self._to_device and array is not batch.get(key) and array.ndim > 1 and array.size:
                out[key] = allocate(specs[key])
                out[key][...] = array
        return out

    def _run(self, indices: BatchIndices, batch: Batch) -> tuple[str, Batch]:
        rows = self.dataset_rows(indices.items)
        ids = [repr(self.store.index.value("id", row)) for row in rows[rows >= 0][: _IDS_SHOWN + 1].tolist()]
        subject = f"the batch of {', '.join(ids[:_IDS_SHOWN])}{' and more' if len(ids) > _IDS_SHOWN else ''}"
        given = {key: batch[key] for key in self._inputs}
        given |= {"index": rows.copy(), "weight": (rows >= 0).astype(np.float32)}
        given = ValuesWithFields(given, partial(self._field_of_rows, rows))
        return subject, self._call(given, subject, indices.epoch, int(indices.items[0]), ("id", "index", "weight"))

    def _field_of_rows(self, rows: NDArray[np.int64], name: str) -> list[Any]:
        if name not in self.store.fields.names:
            raise KeyError(name)
        return [self.store.fields.of_row(row).get(name) if row >= 0 else None for row in rows.tolist()]
