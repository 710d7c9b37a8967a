"""Runs `pipeline.transforms` on the batches of any kind of data."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, EnterStage, Feed, HostFeed, common_specs
from feedline.config.code import RunTimeTransform
from feedline.config.splits import TRAIN
from feedline.plan.plan import Draw
from feedline.runtime.user_functions import Function, TransformError, Values, functions_of
from feedline.store.index import ByteRanges

_ROWS_TRIED = 2
_IDS_SHOWN = 8


def with_transforms(feed: Feed, transforms: Sequence[RunTimeTransform], split: str) -> Feed:
    for number, (transform, function) in enumerate(zip(transforms, functions_of(transforms), strict=True)):
        if split == TRAIN or not transform.train_only:
            function.check()
            feed = (_PerBatch if transform.per == "batch" else _PerExample)(feed, function, number, split == TRAIN)
    return feed


class _Transformed(HostFeed):
    """Frameworks need every shape before the first batch, so the function is tried once on each bucket."""

    not_in_graph = "`pipeline.transforms`"

    def __init__(self, inner: Feed, function: Function, number: int, training: bool) -> None:
        self._inner = inner
        self._function = function
        self._number = number
        self._training = training
        self.store = inner.store
        self.plan = inner.plan
        self.padded = dict(inner.padded)
        self.specs = self._try()

    @abstractmethod
    def _try(self) -> list[dict[str, ArraySpec]]: ...

    def describe(self) -> dict[str, Any]:
        return self._inner.describe()

    def compile(self) -> None:
        self._inner.compile()

    def rows_in(self, draw: Draw) -> NDArray[np.int64]:
        return self._inner.rows_in(draw)

    def spans(self, draw: Draw) -> ByteRanges:
        return self._inner.spans(draw)

    def _trial(self, bucket: int, most_rows: int) -> tuple[Draw, Batch]:
        """A batch of the bucket's first members."""
        members = self.plan.buckets[bucket].members
        rows = np.full(self.plan.buckets[bucket].rows, -1)
        count = min(len(members), len(rows), most_rows)
        rows[:count] = members[:count]
        draw = Draw(0, bucket, rows, count)
        with self.store.holding(self.rows_in(draw)):
            return draw, self._inner.assemble(draw, lambda spec: np.empty(*spec), lambda stage: None)

    def _call(self, values: Values, subject: str, epoch: int, items: list[int]) -> Values:
        # Other splits are the same in every loop.
        seed = [self.plan.order.seed, epoch if self._training else 0, self._number, *(item + 1 for item in items)]
        result = self._function(values, subject, partial(np.random.default_rng, seed))
        if result is None:
            raise self._error(f"returned None for {subject}; return the dict. Only an offline transform can drop one")
        return {key: value for key, value in result.items() if key != "id"}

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

    def _id_of(self, row: int) -> str:
        return str(self.store.index.value("id", row))

    def _error(self, cause: str) -> TransformError:
        return TransformError(f"`{self._function.name}` {cause}.")


class _Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    follows: str | None
    """The padded array whose width it gets."""


class _PerExample(_Transformed):
    def _try(self) -> list[dict[str, ArraySpec]]:
        trials = []
        for bucket in range(len(self.plan.buckets)):
            draw, batch = self._trial(bucket, _ROWS_TRIED)
            trials += [
                (batch, slot, self._run(draw, batch, slot, row)[1])
                for slot, row in enumerate(self.rows_in(draw)[: draw.global_count].tolist())
            ]

        self._outputs: dict[str, _Output] = {}
        for key, array in trials[0][2].items():
            follows = key if key in self._inner.padded and array.ndim else self._padded_like(key, trials)
            self._outputs[key] = _Output(
                array.shape[1:] if follows else array.shape, _usual(array.dtype, self._inner.specs[0].get(key)), follows
            )
        self.padded = {
            key: self._inner.padded.get(key, f"{key}_lengths") for key, out in self._outputs.items() if out.follows
        }
        return [
            self._specs_of(inner, bucket.rows)
            for inner, bucket in zip(self._inner.specs, self.plan.buckets, strict=True)
        ]

    def _padded_like(self, key: str, trials: list[tuple[Batch, int, Batch]]) -> str | None:
        def as_long(other: str, batch: Batch, slot: int, result: Batch) -> bool:
            given = (batch[self._inner.padded[other]][slot],)
            return key in result and result[key].shape[:1] == (np.shape(result.get(other, 0))[:1] or given)

        return next((other for other in self._inner.padded if all(as_long(other, *trial) for trial in trials)), None)

    def _specs_of(self, inner: dict[str, ArraySpec], rows: int) -> dict[str, ArraySpec]:
        specs = {}
        for key, (shape, dtype, follows) in self._outputs.items():
            specs[key] = ArraySpec((rows, *(inner[follows].shape[1:2] if follows else ()), *shape), dtype)
        return specs | {lengths: ArraySpec((rows,), np.dtype(np.int32)) for lengths in self.padded.values()}

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self._inner.assemble(draw, allocate, enter)
        enter(self._function.stage)
        rows = self.rows_in(draw)
        out = {key: np.zeros(*spec) for key, spec in self.specs[draw.bucket].items()}
        for lengths in self.padded.values():
            out[lengths][:] = batch.get(lengths, 1)  # It stands for filler rows.
        for slot, row in enumerate(rows[rows >= 0].tolist()):
            subject, result = self._run(draw, batch, slot, row)
            if result.keys() != self._outputs.keys():
                raise self._error(
                    f"gave {subject} the keys {sorted(result)}, and others {sorted(self._outputs)}; give all the same"
                )
            for key, array in result.items():
                target = out[key][slot, ...]
                if key in self.padded and array.ndim:
                    target = target[: len(array)]
                    out[self.padded[key]][slot] = len(array)
                if array.shape != target.shape or not np.can_cast(array.dtype, target.dtype, "same_kind"):
                    raise self._error(
                        f"gave {subject} a {key!r} of {array.dtype} {list(array.shape)}, and its batch has room for "
                        f"{target.dtype} {list(out[key].shape[1:])}; keep types and shapes, and lengthen nothing"
                    )
                target[...] = array
        return out | {"index": rows}

    def _run(self, draw: Draw, batch: Batch, slot: int, row: int) -> tuple[str, Batch]:
        padded = self._inner.padded
        example_id = self._id_of(row)
        example: Values = {
            key: batch[key][slot, : batch[padded[key]][slot]] if key in padded else batch[key][slot, ...]
            for key in self._inner.specs[0]
            if key not in padded.values()
        }
        subject = f"example {example_id!r}"
        result = self._call({"id": example_id, **example}, subject, draw.epoch, [int(draw.rows[slot])])
        return subject, {key: self._array(value, key, subject) for key, value in result.items()}


class _PerBatch(_Transformed):
    def _try(self) -> list[dict[str, ArraySpec]]:
        results = [self._run(*self._trial(number, bucket.rows))[1] for number, bucket in enumerate(self.plan.buckets)]
        self.padded = {key: lengths for key, lengths in self.padded.items() if {key, lengths} <= results[0].keys()}
        if any(result.keys() != results[0].keys() for result in results):
            raise self._error("gives some batches other keys than the rest; give all the same")
        dtypes = {key: _usual(array.dtype, self._inner.specs[0].get(key)) for key, array in results[0].items()}
        return [{key: ArraySpec(result[key].shape, dtype) for key, dtype in dtypes.items()} for result in results]

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self._inner.assemble(draw, allocate, enter)
        specs = self.specs[draw.bucket]
        enter(self._function.stage)
        if draw.rows[0] < 0:
            blank = {key: np.zeros(*spec) for key, spec in specs.items()}
            return blank | {key: batch[key] for key in (*self.padded.values(), "index") if key in batch}
        subject, result = self._run(draw, batch)
        for key in specs | result:
            if key not in specs or key not in result or result[key].shape != specs[key].shape:
                raise self._error(
                    f"changed the shape of {key!r} for {subject}; it must depend on the batch's shape alone"
                )
        arrays = {key: np.require(result[key], spec.dtype, ["C", "W"]) for key, spec in specs.items()}
        return arrays | {"index": self.rows_in(draw)}

    def _run(self, draw: Draw, batch: Batch) -> tuple[str, Batch]:
        rows = self.rows_in(draw)
        ids = [self._id_of(row) for row in rows[rows >= 0][: _IDS_SHOWN + 1].tolist()]
        subject = f"the batch of {', '.join(map(repr, ids[:_IDS_SHOWN]))}{' and more' * (len(ids) > _IDS_SHOWN)}"
        given = {key: batch[key] for key in self._inner.specs[0]}
        given |= {"index": rows.copy(), "weight": (rows >= 0).astype(np.float32)}
        result = self._call(given, subject, draw.epoch, draw.rows[:1].tolist())
        return subject, {
            key: self._array(value, key, subject) for key, value in result.items() if key not in ("index", "weight")
        }


def _usual(dtype: np.dtype[Any], before: ArraySpec | None) -> np.dtype[Any]:
    """NumPy widens to float64 at the least excuse, and no model wants that."""
    if dtype != np.float64:
        return dtype
    return before.dtype if before and before.dtype.kind == "f" else np.dtype(np.float32)
