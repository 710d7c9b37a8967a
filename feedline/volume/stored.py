"""A stored volume dataset, as far as its index tells."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.store.reader import Store
from feedline.volume.box import StoredArray

Rows = NDArray[np.int64]


class StoredVolumes:
    def __init__(self, store: Store) -> None:
        store.require_kind("volume")
        self.store = store
        index = store.index
        self.dtype = np.dtype(store.manifest.arrays["image"])
        self.label_dtype = np.dtype(store.manifest.arrays["label"])
        self.shapes: Rows = np.array(index.ragged("image_shape").values.reshape(-1, 4))
        """X, Y, Z and channels of every row."""
        self.images = StoredArray(index.byte_ranges("image"), self.shapes)
        self.labels = StoredArray(index.byte_ranges("label"), np.where([1, 1, 1, 0], self.shapes, 1))
        self.labelled = self.labels.places.size > 0
        self.to_mm = index.ragged("affine_values").values.reshape(-1, 4, 4)[:, :3, :3]
        """From a move in voxels to one in millimetres."""
        self.spacings = np.linalg.norm(self.to_mm, axis=1)
        self._landmarks = index.ragged("landmarks_values")
        self.landmark_counts = np.diff(self._landmarks.bounds) // 3

    def landmarks(self, rows: Rows, count: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The first `count` landmarks of each row, and which of them exist. Row -1 has none."""
        numbers = np.arange(count)
        present = (numbers < self.landmark_counts[rows, None]) & (rows >= 0)[:, None]
        positions = (self._landmarks.bounds[rows, None] // 3 + numbers) * present
        return self._landmarks.values.reshape(-1, 3)[positions], present

    def channels(self, rows: Rows) -> int:
        counts = self.shapes[rows, 3]
        if counts.min() != counts.max():
            fewest = self.id_of(rows[counts.argmin()])
            most = self.id_of(rows[counts.argmax()])
            raise ConfigError(
                f"{self.store.folder}: {fewest!r} has {counts.min()} channels and {most!r} has {counts.max()}, so they "
                "cannot share a batch. Put them in different splits or datasets."
            )
        return int(counts[0])

    def statistics(self, channels: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Mean and standard deviation of each channel, over the training volumes with this many channels."""
        fitted = self.store.manifest.fitted["statistics"].get(str(channels))
        if fitted is None:
            raise ConfigError(
                f"{self.store.folder} has no statistics for volumes of {channels} channels, since none was in its "
                "train split. Add some and preprocess with --refit, or do without `normalize`."
            )
        return np.array(fitted["mean"]), np.array(fitted["std"])

    def id_of(self, row: int | np.integer) -> str:
        return str(self.store.index.value("id", int(row)))


def read_example(store: Store, row: int) -> dict[str, Any]:
    arrays = ("image", "affine", "source_affine", "label", "landmarks")
    return {name: store.read(name, row) for name in arrays if store.index.value(f"{name}_bytes", row)}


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
