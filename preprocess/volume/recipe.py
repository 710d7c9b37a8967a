"""Volumes as a `Recipe`."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.config.schema import SourceSettings
from feedline.config.volume import VolumeSettings
from feedline.errors import ConfigError
from feedline.preprocess.recipe import Converted, Discovery, Fit, Source, Totals, digest
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.discover import discover
from feedline.preprocess.volume.statistics import fit_statistics


class VolumeRecipe:
    kind = "volume"

    def __init__(self, source: SourceSettings, settings: VolumeSettings) -> None:
        self._source, self._settings = source, settings
        self.shard_settings = settings.model_dump()

    def discover(self) -> Discovery:
        found = discover(self._source)
        sources = cast(list[VolumeSource], found.sources)
        if self._settings.centroids and sources and not any(source.label for source in sources):
            raise ConfigError(
                f"`preprocess.volume.centroids` needs label maps, and {self._source.root} has none. "
                "Put them in labels/ beside images/, or name them with `preprocess.source.labels`."
            )
        return found

    def convert(self, source: Source) -> Converted:
        from feedline.preprocess.volume.convert import convert  # Spares speech jobs the import of nibabel.

        return convert(cast(VolumeSource, source), self._settings)

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        settings_digest, statistics = digest(self.shard_settings), fit_statistics(totals)
        if earlier.get("settings_digest") == settings_digest:
            statistics |= earlier["statistics"]
        return Fit({}, {"settings_digest": settings_digest, "statistics": statistics}, {})
