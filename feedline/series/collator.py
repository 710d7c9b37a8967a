"""Makes batches of windows. A window is only ever a number: none is stored."""

import numpy as np

from feedline.batch import Allocate, Batch, Collator, EnterStage
from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.series import kernels
from feedline.series.config import FORECAST, SeriesPipelineSettings, WindowSettings
from feedline.series.forecast import ForecastCollator
from feedline.series.scaler import Scaler
from feedline.series.windows import WindowCollator
from feedline.store.index import ByteRanges

# Below this, the pool's bookkeeping costs more than fresh memory.
_BYTES_WORTH_A_BUFFER = 100_000


def make_collator(split: Split[SeriesPipelineSettings]) -> Collator:
    is_forecast = split.name == FORECAST and "future" in split.store.manifest.fitted
    return ForecastCollator(split) if is_forecast else SeriesCollator(split)


class SeriesCollator(WindowCollator):
    only_copies = True

    def __init__(self, split: Split[SeriesPipelineSettings]) -> None:
        super().__init__(split)
        self._stride = self.window.stride
        self._runs, count, too_short = _runs_of(split, self.window)
        self.lay_out(split, np.arange(count), too_short, with_targets=True)
        self._places = self.store.ranges("values")
        self._shape = (self.window.span, len(self.scaler.columns))
        self._picks = tuple(_pick(self.scaler, rows, names) for rows, names in self.contents.values())
        self._pooled = {key: 4 * np.prod(spec.shape) > _BYTES_WORTH_A_BUFFER for key, spec in self.arrays.items()}

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        located = kernels.locate(self._runs, self._stride, indices.items)
        arrays = {key: allocate(spec) if self._pooled[key] else np.empty(*spec) for key, spec in self.arrays.items()}
        # The kernel always takes three arrays, so that it is compiled once.
        unused = np.empty((len(indices.items), 0), np.float32)
        flat = tuple(arrays[key].reshape(len(unused), -1) if key in arrays else unused for key in self.contents)
        with self.store.holding(located[2]):
            source = (self.store.files, self._places, located)
            self.store.read_with(kernels.cut_windows, *source, self.series_numbers, self._shape, self._picks, flat)
        return arrays | self.row_keys(located[0], located[1])

    def dataset_rows(self, items: Integers) -> Integers:
        return kernels.locate(self._runs, self._stride, items)[0]

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        rows, starts, _ = kernels.locate(self._runs, self._stride, indices.items[indices.items >= 0])
        row_bytes = 8 * self._shape[1]
        shard, offset, _ = self.store.index.byte_ranges_of(["values"], rows)
        skipped = row_bytes * np.maximum(starts, 0, dtype=np.int64)
        return ByteRanges(shard, offset + skipped, np.full_like(shard, row_bytes * self._shape[0]))


def _runs_of(split: Split[SeriesPipelineSettings], window: WindowSettings) -> tuple[Integers, int, int]:
    """The unbroken runs that hold a window, as the kernels take them, and the counts of windows and short series."""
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
    return np.ascontiguousarray(runs), int(counts.sum()), len(short)


def _pick(scaler: Scaler, rows: Integers, names: list[str]) -> kernels.Pick:
    columns = [scaler.columns.index(name) for name in names]
    numbers = scaler.to_dict()
    places = (rows[:, None] * len(scaler.columns) + np.array(columns, int)).astype(np.uint32).ravel()
    # One scaling for all is repeated for each row of a window, so that the kernel's loop is flat.
    repeats = 1 if scaler.series else len(rows)
    center, spread = (
        np.tile(np.atleast_2d(numbers[key]).take(columns, axis=1), repeats) for key in ("center", "spread")
    )
    return kernels.Pick(places, center, 1 / spread, bool(len(places) and (np.diff(places) == 1).all()))
