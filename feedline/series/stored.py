"""A stored dataset of series."""

from typing import Any

import numpy as np

from feedline.errors import ConfigError
from feedline.series.config import SeriesPipelineSettings
from feedline.series.scaler import Scaler
from feedline.store.reader import Store
from feedline.utils.formatting import column_name


def scaler_for(store: Store, settings: SeriesPipelineSettings) -> Scaler:
    store.require_kind("series")
    fitted = store.manifest.fitted
    center = np.zeros(len(fitted["columns"]))
    spread = np.ones(len(fitted["columns"]))
    if settings.normalize != "none":
        span = np.subtract(fitted["max"], fitted["min"])
        center = fitted["min" if settings.normalize == "minmax" else "mean"]
        spread = span if settings.normalize == "minmax" else fitted["std"]
        spread = np.where((span > 0) & np.greater(spread, 0), spread, 1)  # A constant column is only shifted.
    try:
        used = settings.window.model_dump(include={"inputs", "targets"}) if settings.window else {}
        return Scaler(columns=fitted["columns"], center=center, spread=spread, **used)
    except ConfigError as error:
        raise ConfigError(f"`pipeline.window`: in {store.folder} {error}") from None


def read_example(store: Store, row: int) -> dict[str, Any]:
    times = store.read("times", row)
    return {
        "series": store.index.value("series", row),
        "columns": list(store.manifest.fitted["columns"]),
        "values": store.read("values", row),
        "times": times.view("M8[us]") if store.manifest.fitted["clock"] == "dates" else times,
    }


def describe(store: Store) -> dict[str, Any]:
    rows = store.index.numbers("rows")
    fitted = store.manifest.fitted
    by_split = {split: int(rows[store.rows_of(split)].sum()) for split in store.manifest.splits}
    return {"columns": fitted["columns"], "ordered_by": fitted["clock"], "rows": by_split}


def prepare_mixture(store: Store) -> None:
    store.require_alike("columns", lambda manifest: list(map(column_name, manifest.fitted["columns"])))
