"""Makes batches of windows. A window is only ever a number: none is stored."""

from typing import Any

import numpy as np

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.series import kernels
from feedline.series.config import SeriesPipelineSettings, WindowSettings
from feedline.series.scaler import Scaler
from feedline.series.stored import scaler_for
from feedline.store.index import ByteRanges

_FLOAT32 = np.dtype(np.float32)
# Below this, the pool's bookkeeping costs more than fresh memory.
_BYTES_WORTH_A_BUFFER = 100_000


class SeriesCollator(Collator):
    only_copies = True

    def __init__(self, split: Split[SeriesPipelineSettings]) -> None:
        store = split.store
        if not (window := split.settings.window):
            raise ConfigError(f"{store.folder} holds series. Add `window: {{length: 96, horizon: 24}}` to `pipeline`.")
        self.store = store
        self._stride = window.stride
        scaler = scaler_for(store, split.settings)
        self._runs, count, self._left_out = _runs_of(split, window)
        settings = {"window": window.model_dump(exclude={"inputs", "targets"}, exclude_defaults=True)}
        self.plan = split.plan(np.arange(count), dataset_rows=self.dataset_rows).with_settings(settings)
        rows = self.plan.buckets[0].rows
        self._places = store.index.byte_ranges("values")
        self._shape = (window.span, len(scaler.columns))
        self._picks = (
            _pick(scaler, scaler.inputs, np.arange(window.length) * window.every),
            _pick(scaler, scaler.targets, window.first_target + np.arange(window.horizon) * window.every),
        )
        self._arrays = {
            "inputs": ArraySpec((rows, window.length, len(scaler.inputs)), _FLOAT32),
            "targets": ArraySpec((rows, window.horizon, len(scaler.targets)), _FLOAT32),
        }
        self._pooled = {key: 4 * np.prod(spec.shape) > _BYTES_WORTH_A_BUFFER for key, spec in self._arrays.items()}
        self._served = self._arrays if window.horizon else {"inputs": self._arrays["inputs"]}
        self.specs = [self._served | {"start": ArraySpec((rows,), np.dtype(np.int32))}]

    def describe(self) -> dict[str, Any]:
        shapes = {key: list(spec.shape) for key, spec in self._served.items()}
        return self.plan.totals("windows") | shapes | self._left_out

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        located = kernels.locate(self._runs, self._stride, indices.items)
        arrays = {key: allocate(spec) if self._pooled[key] else np.empty(*spec) for key, spec in self._arrays.items()}
        inputs, targets = arrays.values()
        flat = (inputs.reshape(len(inputs), -1), targets.reshape(len(inputs), len(self._picks[1].places)))
        with self.store.holding(located[2]):
            failed = kernels.cut_windows(self.store.files, self._places, located, self._shape, self._picks, flat)
        self.store.check_read(failed)
        return {key: arrays[key] for key in self._served} | {"start": located[1], "index": located[0]}

    def dataset_rows(self, items: Integers) -> Integers:
        return kernels.locate(self._runs, self._stride, items)[0]

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        rows, starts, _ = kernels.locate(self._runs, self._stride, indices.items[indices.items >= 0])
        row_bytes = 8 * self._shape[1]
        shard, offset, _ = self.store.index.byte_ranges_of(["values"], rows)
        skipped = row_bytes * np.maximum(starts, 0, dtype=np.int64)
        return ByteRanges(shard, offset + skipped, np.full_like(shard, row_bytes * self._shape[0]))


def _runs_of(split: Split[SeriesPipelineSettings], window: WindowSettings) -> tuple[Integers, int, dict[str, int]]:
    """The unbroken runs that hold a window, as the kernels take them; the number of windows; and what gives none."""
    store = split.store
    index = store.index
    ragged = index.ragged("runs_values")
    rows = np.repeat(np.arange(len(index)), np.diff(ragged.bounds) // 2)
    inside = np.isin(rows, split.rows)
    rows = rows[inside]
    starts, stops = ragged.values.reshape(-1, 2)[inside].astype(np.int64).T
    before = np.full(len(rows), -1)
    if window.lead_in:
        # Targets always stay inside their split.
        reach = window.first_target if window.horizon else window.span - 1
        starts = np.where(starts == 0, -np.minimum(index.numbers("history")[rows], reach), starts)
        before[starts < 0] = [index.find(index.value("follows", row), row) for row in rows[starts < 0].tolist()]
    counts = np.maximum((stops - starts - window.span) // window.stride + 1, 0)
    if not counts.any():
        raise ConfigError(
            f"{store.folder}: a window spans {window.span:,} rows, and the longest unbroken run in "
            f"{split.name} has {(stops - starts).max(initial=0):,}. "
            "Shorten `pipeline.window`, set its `lead_in`, or enlarge the split."
        )
    if len(short := np.setdiff1d(split.rows, rows[counts > 0])):
        warn(
            f"{store.folder}: {len(short):,} of {len(split.rows):,} series in {split.name} have no {window.span:,} "
            f"unbroken rows for a window, such as {index.value('id', int(short[0]))!r}. They are left out."
        )
    runs = np.stack([np.cumsum(counts) - counts, rows, before, starts])[:, counts > 0]
    return np.ascontiguousarray(runs), int(counts.sum()), {"too_short": len(short)} if len(short) else {}


def _pick(scaler: Scaler, names: list[str], rows: Integers) -> kernels.Pick:
    columns = [scaler.columns.index(name) for name in names]
    numbers = scaler.to_dict()
    places = (rows[:, None] * len(scaler.columns) + columns).astype(np.uint32).ravel()
    center = np.tile(np.take(numbers["center"], columns), len(rows))
    spread = np.tile(np.take(numbers["spread"], columns), len(rows))
    return kernels.Pick(places, center, 1 / spread, bool(len(places) and (np.diff(places) == 1).all()))
