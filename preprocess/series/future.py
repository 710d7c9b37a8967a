"""The rows at the end of a series that have only its known-future columns. They become the split `forecast`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.preprocess.series.series import SeriesSource, filled_forward, unbroken_runs
from feedline.preprocess.sources.source import Source
from feedline.series.config import FORECAST
from feedline.utils.formatting import column_name, nearest

_KEY = "`preprocess.series.future`"


def spelt_as_in(columns: Sequence[str], future: Sequence[str]) -> list[str]:
    """The names of the known-future columns, as the dataset spells them."""
    known = {column_name(name): name for name in columns}
    for name in future:
        if column_name(name) not in known:
            hint = f"Did you mean {match!r}?" if (match := nearest(name, columns)) else "Name columns of numbers."
            raise ConfigError(f"{_KEY}: {name!r} is no column of values; they are: {', '.join(columns):.300}. {hint}")
    if known.keys() == set(map(column_name, future)):
        raise ConfigError(f"{_KEY} names every column, which leaves none to predict. Remove the targets from it.")
    return [known[name] for name in dict.fromkeys(map(column_name, future))]


def filled_to_the_present(series: SeriesSource, future: Sequence[str]) -> NDArray[np.float64]:
    """The values with `missing: forward`, which must not invent targets for the rows that are yet to come."""
    values = filled_forward(series.values)
    if future:
        values[_rows_so_far(series, future) :, ~_is_future(series, future)] = np.nan
    return values


def detach_future(
    pool: list[SeriesSource], future: Sequence[str], max_gap: float | None
) -> tuple[list[SeriesSource], list[SeriesSource]]:
    """Each series up to its last observed row, and the rows after that, for those that have any."""
    pasts = []
    futures = []
    for series in pool:
        now = _rows_so_far(series, future)
        pasts.append(replace(series, values=series.values[:now], times=series.times[:now]))
        if now < len(series.times):
            ahead = replace(series, values=series.values[now:], times=series.times[now:])
            # A window needs the unbroken run that leads up to the first future row.
            joined = replace(series, values=series.values[: now + 1].copy(), times=series.times[: now + 1])
            joined.values[now] = 0
            history = now - int(unbroken_runs(joined, max_gap)[-1, 0])
            futures.append(replace(ahead, history=history))
    return pasts, futures


def with_forecast_split(parts: list[Source], futures: list[SeriesSource]) -> list[Source]:
    """`parts` have their splits. Each series' future rows follow its last part."""
    if any(part.split == FORECAST for part in parts):
        raise ConfigError(f"{_KEY} makes a split named {FORECAST!r}, and there is one already. Rename that split.")
    in_order = sorted(cast(list[SeriesSource], parts), key=lambda part: part.times[0])
    last = {part.labels.get("series", part.id): part.id for part in in_order}
    added = [
        replace(each, id=f"{each.id}@{FORECAST}", split=FORECAST, labels={"series": each.id, "follows": last[each.id]})
        for each in futures
    ]
    return sorted([*parts, *added], key=lambda part: part.id)


def only_future_columns(series: SeriesSource, future: Sequence[str]) -> SeriesSource:
    return replace(series, values=series.values[:, _is_future(series, future)])


def _is_future(series: SeriesSource, future: Sequence[str]) -> NDArray[np.bool_]:
    return np.isin(list(map(column_name, series.names)), list(map(column_name, future)))


def _rows_so_far(series: SeriesSource, future: Sequence[str]) -> int:
    """Up to the last row with a value in any other column. A series with no such row is left whole."""
    observed = np.flatnonzero(~np.isnan(series.values[:, ~_is_future(series, future)]).all(axis=1))
    return int(observed[-1]) + 1 if len(observed) else len(series.values)
