"""A stored volume dataset, as far as its index tells."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compat.zstd import decoder_addresses
from feedline.compiled.zstd import Bytes, Zstd
from feedline.errors import ConfigError
from feedline.store.files import ALL_READ
from feedline.store.native import no_leases
from feedline.store.reader import Store
from feedline.store.recovery import DamagedShard, rebuild_advice
from feedline.volume.box import StoredArray
from feedline.volume.scratch import Scratch
from feedline.volume.tiles import Tiles, read_tiles

Rows = NDArray[np.int64]

REFIT_ADVICE = "Run `feedline preprocess --refit`, which converts it again, and fits the statistics anew."
_WHOLE_VOLUME = np.empty((0, 5))
# Only the part that is used takes memory. A larger box gets fresh memory each time.
_MOST_ROOM = 1 << 29


class StoredVolumes:
    def __init__(self, store: Store) -> None:
        store.require_kind("volume")
        self.store = store
        index = store.index
        self.compressed = is_compressed(store)
        self.dtype = _dtype_of(store, "image")
        self.label_dtype = _dtype_of(store, "label")
        self.shapes = self._shapes("image")
        """X, Y, Z and channels of every row."""
        self.images = self._stored("image", self.shapes)
        self.labels = self._stored("label", np.where([1, 1, 1, 0], self.shapes, 1))
        self.labelled = self.labels.places.size > 0
        has_targets = self.stored_name("target") in store.manifest.arrays
        self.targets = self._stored("target", self._shapes("target")) if has_targets else None
        self.scratch = Scratch()
        most_values = max(int(each.shapes.prod(axis=1).max()) for each in (self.images, self.targets or self.images))
        self._room = min(4 * most_values, _MOST_ROOM) if self.compressed else 0
        self._minima: dict[int, list[float]] = {}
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

    def channels(self, rows: Rows, array: str = "image") -> int:
        counts = (self.targets if self.targets and array == "target" else self.images).shapes[rows, 3]
        if counts.min() != counts.max():
            fewest = self.id_of(rows[counts.argmin()])
            most = self.id_of(rows[counts.argmax()])
            raise ConfigError(
                f"{self.store.folder}: {'' if array == 'image' else f'the {array} of '}{fewest!r} has {counts.min()} "
                f"channels and {most!r} has {counts.max()}, so they cannot share a batch. Put them in different "
                "splits or datasets."
            )
        return int(counts[0])

    def statistics(self, channels: int, *, of_foreground: bool = False) -> dict[str, NDArray[np.float64]]:
        """Each channel's `mean` and `std` over the training volumes with this many channels.

        Those of the foreground also have `low` and `high`.
        """
        folder = self.store.folder
        fitted = self.store.manifest.fitted
        if str(channels) not in fitted["statistics"]:
            raise ConfigError(
                f"{folder} has no statistics for volumes of {channels} channels, since none was in its "
                "train split. Add some and preprocess with --refit, or do without `normalize`."
            )
        found = fitted.get("foreground_statistics" if of_foreground else "statistics", {}).get(str(channels))
        if found is None:
            if all(self.store.index.summary("foreground_values", row) is not None for row in range(len(self.shapes))):
                raise ConfigError(
                    f"{folder}: `normalize: ct` needs foreground, and the train split has none. Check its label maps."
                )
            raise ConfigError(
                f"{folder} was made by a release that kept no statistics of the foreground, and `normalize: ct` "
                f"needs them. {REFIT_ADVICE}"
            )
        return {name: np.array(values) for name, values in found.items()}

    def minima(self, rows: Rows, channels: int) -> NDArray[np.float64]:
        """[rows, channels]. A volume from a release that did not record them is read once."""
        for row in set(rows[rows >= 0].tolist()) - self._minima.keys():
            recorded = self.store.index.summary("minimum", row)
            self._minima[row] = recorded or self.store.read("image", row).min(axis=(0, 1, 2)).tolist()
        return np.array([self._minima.get(row, [0] * channels) for row in rows.tolist()], float)

    def stored_name(self, array: str) -> str:
        return f"{array}_tiles" if self.compressed else array

    def room_for_tiles(self) -> Bytes:
        return self.scratch.array("tiles", (self._room,), np.dtype(np.uint8))

    def id_of(self, row: int | np.integer) -> str:
        return str(self.store.index.value("id", int(row)))

    def read_with(self, read: Callable[..., int], *arguments: Any) -> None:
        """As `Store.read_with`, for the kernels of volumes, which return the row that failed."""
        _read_with(self.store, read, *arguments)

    def _shapes(self, array: str) -> Rows:
        column = f"{array}_shape_values" if self.compressed else f"{array}_shape"
        return self.store.index.ragged(column).values.reshape(-1, 4).astype(np.int64)

    def _stored(self, array: str, shapes: Rows) -> StoredArray:
        places = self.store.ranges(self.stored_name(array))
        return StoredArray(places, shapes, _tiles_of(self.store, array) if self.compressed else None)


def is_compressed(store: Store) -> bool:
    return "image_tiles" in store.manifest.arrays


def check_mixture(store: Store) -> None:
    """What their lists of arrays do not tell."""
    store.require_alike("ignore label", lambda manifest: manifest.fitted.get("ignore_label"))
    if is_compressed(store):
        keys = ("dtype", "label_dtype", "compress")
        store.require_alike("volume settings", lambda manifest: {key: manifest.settings["volume"][key] for key in keys})


def read_example(store: Store, row: int) -> dict[str, Any]:
    example: dict[str, Any] = {}
    for name in ("image", "affine", "source_affine", "label", "target", "landmarks"):
        if name in store.manifest.arrays and store.index.value(f"{name}_bytes", row):
            example[name] = store.read(name, row)
        elif f"{name}_tiles" in store.manifest.arrays and store.index.value(f"{name}_tiles_bytes", row):
            example[name] = _decompressed(store, name, row)
    if shape := store.index.summary("source_shape", row):
        example["source_shape"] = np.array(shape, np.int64)
    if store.index.summary("source_has_position", row) == [0]:
        example["source_has_position"] = False
    if "ignore_label" in store.manifest.fitted:
        example["ignore_label"] = store.manifest.fitted["ignore_label"]
    return example


def _decompressed(store: Store, array: str, row: int) -> NDArray[Any]:
    shape = np.array(store.index.value(f"{array}_shape_values", row), np.int64)
    voxels = np.empty(shape, _dtype_of(store, array))
    limits = np.array([(0, 0, 0), shape[:3] - 1])
    source = (store.ranges(f"{array}_tiles"), _tiles_of(store, array), row, np.append(shape, 1)[:4])
    out = voxels.reshape(-1).view(np.uint8)

    def read() -> int:
        return ALL_READ if read_tiles(store.files, no_leases(store.files), *source, limits, _WHOLE_VOLUME, out) else row

    with store.holding(row):
        _read_with(store, read)
    return voxels


def _dtype_of(store: Store, array: str) -> np.dtype[Any]:
    if not is_compressed(store):
        return np.dtype(store.manifest.arrays[array])
    settings = store.manifest.settings["volume"]
    names: dict[str, str] = {"image": settings["dtype"], "label": settings["label_dtype"], "target": "float32"}
    return np.dtype(names[array])


def _tiles_of(store: Store, array: str) -> Tiles:
    size = np.array(store.manifest.settings["volume"]["compress"]["tile"], np.int64)
    return Tiles(store.ranges(f"{array}_bounds"), size, Zstd(*decoder_addresses()))


def _read_with(store: Store, read: Callable[..., int], *arguments: Any) -> None:
    row = ALL_READ

    def failed_shard() -> int:
        nonlocal row
        row = read(*arguments)
        return ALL_READ if row == ALL_READ else int(store.index.value("shard", row))

    try:
        store.read_with(failed_shard)
    except DamagedShard:
        if not is_compressed(store):
            raise
        path = store.shard_path(row)
        raise DamagedShard(
            f"{path} is damaged: a tile of {store.index.value('id', row)!r} cannot be decompressed, or fails its "
            f"checksum. {rebuild_advice(path.parent)}"
        ) from None


def describe(store: Store) -> dict[str, Any]:
    volumes = StoredVolumes(store)
    facts = {
        "dtype": volumes.dtype.name,
        "channels": np.unique(volumes.shapes[:, 3]).tolist(),
        "smallest_shape": volumes.shapes[:, :3].min(axis=0).tolist(),
        "largest_shape": volumes.shapes[:, :3].max(axis=0).tolist(),
        "finest_mm": volumes.spacings.min(axis=0).round(4).tolist(),
        "coarsest_mm": volumes.spacings.max(axis=0).round(4).tolist(),
        "labelled": int(volumes.labelled.sum()),
        "landmarks": np.unique(volumes.landmark_counts).tolist(),
    }
    if volumes.targets:
        facts["with_target"] = int(np.count_nonzero(volumes.targets.places.size))
    if volumes.compressed:
        facts["tile"] = store.manifest.settings["volume"]["compress"]["tile"]
    return facts | {key: value for key, value in store.manifest.fitted.items() if key == "ignore_label"}
