"""Medical volumes as a `Kind`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.config.source import SourceSettings
from feedline.kind import Kind
from feedline.volume import config

if TYPE_CHECKING:
    from feedline.batch import Batch, Collator, GraphDecoder, Ops
    from feedline.plan.split import Split
    from feedline.preprocess.preprocessor import Preprocessor
    from feedline.store.reader import Store
    from feedline.utils.preview import Strip


class VolumeKind(Kind):
    name = "volume"
    preprocess_settings = config.VolumePreprocessSettings
    pipeline_settings = config.VolumePipelineSettings
    augment_step = config.VolumeAugmentStep
    pipeline_options = ("normalize: corpus", "dtype: float16", "dtype: uint8", "dtype: int16", "dtype: uint16")
    identifying_keys = (
        "preprocess.source.images",
        "preprocess.source.labels",
        "preprocess.source.landmarks",
        "preprocess.source.landmark_space",
    )

    def find_data_file(self, files: list[Path]) -> Path | None:
        from feedline.preprocess.series.files import is_flat_array
        from feedline.preprocess.speech.files import is_audio
        from feedline.preprocess.volume.files import is_volume

        # Speech corpora often keep features or embeddings in .npy files.
        candidates = [path for path in files if path.suffix != ".npy"] if any(map(is_audio, files)) else files
        return next((path for path in candidates if is_volume(path) and not is_flat_array(path)), None)

    def recognizes(self, source: SourceSettings, files: list[Path]) -> bool:
        from feedline.preprocess.series.files import has_rows_of_numbers
        from feedline.preprocess.volume.discover import names_volumes
        from feedline.preprocess.volume.files import is_dicom

        if not source.root.is_file():
            return any(map(is_dicom, files))
        return not has_rows_of_numbers(source.root) and (any(map(is_dicom, files)) or names_volumes(source.root))

    def readable_files(self) -> str:
        from feedline.preprocess.volume.discover import WHAT_IS_READ

        return WHAT_IS_READ

    def layouts(self) -> list[str]:
        from feedline.preprocess.volume.discover import LAYOUTS

        return list(LAYOUTS)

    def preprocessor(self, settings: Any) -> Preprocessor:
        from feedline.preprocess.volume.preprocessor import VolumePreprocessor

        return VolumePreprocessor(settings)

    def collator(self, split: Split[Any]) -> Collator:
        from feedline.volume.collator import VolumeCollator

        return VolumeCollator(split)

    def graph_decoder(self, collator: Any, ops: Ops) -> GraphDecoder:
        from feedline.volume.graph import VolumeGraphDecoder

        return VolumeGraphDecoder(collator)

    def read_example(self, store: Store, row: int) -> dict[str, Any]:
        index = store.index
        subject = {"subject": index.value("subject", row)} if "subject" in index else {}
        arrays = ("image", "affine", "source_affine", "label", "landmarks")
        return subject | {name: store.read(name, row) for name in arrays if index.value(f"{name}_bytes", row)}

    def describe(self, store: Store) -> dict[str, Any]:
        from feedline.volume.stored import StoredVolumes

        volumes = StoredVolumes(store)
        return {
            "dtype": volumes.dtype.name,
            "channels": np.unique(volumes.shapes[:, 3]).tolist(),
            "smallest_shape": volumes.shapes[:, :3].min(axis=0).tolist(),
            "largest_shape": volumes.shapes[:, :3].max(axis=0).tolist(),
            "finest_mm": volumes.spacings.min(axis=0).round(4).tolist(),
            "coarsest_mm": volumes.spacings.max(axis=0).round(4).tolist(),
            "labelled": int(volumes.labelled.sum()),
            "landmarks": np.unique(volumes.landmark_counts).tolist(),
        }

    def preview(self, store: Store, batch: Batch, slot: int) -> Strip:
        from feedline.volume.preview import draw_slices
        from feedline.volume.stored import StoredVolumes

        return draw_slices(StoredVolumes(store), batch, slot)


KIND = VolumeKind()
