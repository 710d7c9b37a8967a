"""Volumes as a `feedline.kind.Kind`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batch import Batch
from feedline.config.schema import PipelineSettings
from feedline.plan.plan import Rank
from feedline.store.reader import Store
from feedline.volume.collator import VolumeFeed
from feedline.volume.stored import StoredVolumes

if TYPE_CHECKING:
    from feedline.utils.preview import Strip


def read_example(store: Store, row: int) -> dict[str, Any]:
    index = store.index
    subject = {"subject": index.value("subject", row)} if "subject" in index else {}
    arrays = ("image", "affine", "source_affine", "label", "landmarks")
    return subject | {name: store.read(name, row) for name in arrays if index.value(f"{name}_bytes", row)}


def describe(store: Store) -> dict[str, Any]:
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


def prepare_mixture(store: Store) -> None:
    """Volumes of one dtype need nothing."""


def open_feed(store: Store, settings: PipelineSettings, split: str, rank: Rank) -> VolumeFeed:
    return VolumeFeed(StoredVolumes(store), settings, split, rank)


def illustrate(store: Store, batch: Batch, slot: int) -> "Strip":
    from feedline.volume.preview import draw_slices

    return draw_slices(StoredVolumes(store), batch, slot)
