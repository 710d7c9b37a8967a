"""Hands a whole series to the user's transforms, before it is cut."""

from dataclasses import replace

import numpy as np

from feedline.batch import EnterStage
from feedline.preprocess.series.meaning import DATES, ROWS
from feedline.preprocess.series.series import Series
from feedline.runtime.user_functions import TransformError, Transforms, taken


def transformed(series: Series, transforms: Transforms, enter: EnterStage) -> Series:
    times = series.times.astype("M8[us]" if series.clock == DATES else series.times.dtype)
    given = {"id": series.id, "values": series.values.copy(), "times": times, "columns": list(series.names)}
    result = given | taken(transforms.apply(dict(given), enter, "discover"), ("values", "times", "columns"), "values")
    try:
        values = np.array(result["values"], np.float64)
        names = tuple(map(str, result["columns"]))
        times = np.arange(len(values)) if series.clock == ROWS else np.asarray(result["times"], times.dtype)
        sound = values.shape == (len(times), len(set(names))) and values.size and (times[1:] > times[:-1]).all()
    except (ValueError, TypeError):
        sound = False
    if not sound:
        raise TransformError(
            f"a transform left {series.id!r} inconsistent; return `values` as [time, columns], a name in `columns` for "
            "each column, and rising `times`, one for each row"
        )
    values[np.isinf(values)] = np.nan
    return replace(series, values=values, names=names, times=times.astype(series.times.dtype))
