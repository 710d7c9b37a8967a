"""Volumes as a `Preprocessor`."""

from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.source import SourceSettings
from feedline.errors import ConfigError
from feedline.preprocess.preprocessor import Converted, Discovery, Fit, Preprocessor, Source, Totals, digest
from feedline.preprocess.sources.walk import Listing
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.discover import discover
from feedline.preprocess.volume.scan import Scan
from feedline.preprocess.volume.statistics import fit_statistics
from feedline.volume.config import VolumePreprocessSettings


class VolumePreprocessor(Preprocessor):
    kind = "volume"

    def __init__(self, settings: VolumePreprocessSettings) -> None:
        super().__init__(settings)
        self._settings = settings.volume
        self.shard_settings = settings.volume.model_dump(exclude_defaults=True)

    def discover(self, source: SourceSettings, listing: Listing, enter: EnterStage) -> Discovery:
        found = discover(source, listing)
        sources = cast(list[VolumeSource], found.sources)
        if self._settings.centroids and sources and not any(each.label for each in sources):
            raise ConfigError(
                f"`preprocess.volume.centroids` needs label maps, and {source} has none. "
                "Put them in labels/ beside images/, or name them with `preprocess.source.labels`."
            )
        return found

    def reconcile(self, found: Discovery) -> None:
        found.require_label("subject", "has no subject, unlike other volumes; fill it in")

    def read(self, source: Source) -> Scan:
        from feedline.preprocess.volume.assemble import read_image  # Spares discovery the import of nibabel.

        return read_image(cast(VolumeSource, source))

    def convert(self, source: Source, content: Scan, enter: EnterStage) -> Converted:
        from feedline.preprocess.volume.convert import convert

        transform = partial(self.transforms.apply, enter=enter) if self.transforms else None
        return convert(cast(VolumeSource, source), content, self._settings, transform)

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        settings_digest = digest([self.shard_settings, self.transforms.digests()])
        statistics = fit_statistics(totals)
        if earlier.get("settings_digest") == settings_digest:
            statistics |= earlier["statistics"]
        return Fit({}, {"settings_digest": settings_digest, "statistics": statistics}, {})
