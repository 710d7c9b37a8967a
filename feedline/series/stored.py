"""A stored dataset of series."""

import numpy as np

from feedline.errors import ConfigError
from feedline.series.config import SeriesPipelineSettings
from feedline.series.scaler import Scaler
from feedline.store.reader import Store


def scaler_for(store: Store, settings: SeriesPipelineSettings) -> Scaler:
    store.require_kind("series")
    fitted = store.manifest.fitted
    window = settings.window
    center = np.zeros(len(fitted["columns"]))
    spread = np.ones(len(fitted["columns"]))
    if settings.normalize != "none":
        span = np.subtract(fitted["max"], fitted["min"])
        center, spread = (fitted["min"], span) if settings.normalize == "minmax" else (fitted["mean"], fitted["std"])
        spread = np.where((span > 0) & np.greater(spread, 0), spread, 1)  # A constant column is only shifted.
    try:
        inputs, targets = (window.inputs, window.targets) if window else (None, None)
        return Scaler(columns=fitted["columns"], center=center, spread=spread, inputs=inputs, targets=targets)
    except ConfigError as error:
        raise ConfigError(f"`pipeline.window`: in {store.folder} {error}") from None
