"""Reads the voxels that foreground patches are centred on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.native import no_leases, read_into
from feedline.store.ranges import CheckedRanges
from feedline.volume.foreground import foreground_places, sample_classes
from feedline.volume.stored import Rows, StoredVolumes
from feedline.volume.tiles import Tiles, read_frame

_VOXEL_BYTES = 12


class StoredForeground:
    def __init__(self, volumes: StoredVolumes) -> None:
        self._volumes = volumes
        self._places = volumes.store.ranges("foreground_frame" if volumes.compressed else "foreground")
        self.exists = self._places.size > 0
        self._made: dict[int, tuple[Integers, Integers]] = {}

    def pick(self, rows: Rows, draws: Doubles, class_draws: Doubles | None) -> NDArray[np.int32]:
        """A voxel [3] for each row that is not -1: of the whole foreground, or of the class that is drawn."""
        volumes = self._volumes
        voxels = np.zeros((len(rows), 3), np.int32)
        unread = rows.copy()
        places = np.zeros((len(rows), 2), np.int64)
        for slot in np.flatnonzero(rows >= 0).tolist():
            row = int(rows[slot])
            positions, counts = ((), ()) if class_draws is None else self._classes_of(row)
            if class_draws is not None and len(counts):
                drawn = int(class_draws[slot] * len(counts))
                position = positions[int(sum(counts[:drawn])) + int(draws[slot] * counts[drawn])]
                voxels[slot] = np.unravel_index(int(position), volumes.shapes[row, :3])
                unread[slot] = -1
            else:
                recorded = volumes.store.index.summary("foreground_count", row)
                count = int(recorded[0]) if recorded else self._places.size[row] // _VOXEL_BYTES
                places[slot] = int(draws[slot] * count), count
        volumes.read_with(_read_voxels, volumes.store.files, self._places, volumes.images.tiles, unread, places, voxels)
        return voxels

    def _classes_of(self, row: int) -> tuple[Any, Any]:
        """As from `sample_classes`. The label map is read once if its release did not record them."""
        store = self._volumes.store
        if (counts := store.index.summary("class_counts", row)) is not None or not self._volumes.labelled[row]:
            return store.index.summary("class_positions", row), counts or ()
        if row not in self._made:
            label = store.read("label", row)
            self._made[row] = sample_classes(foreground_places(label, label, None), label)
        return self._made[row]


@kernel(release_gil=True)
def _read_voxels(
    files: ShardFiles,
    ranges: CheckedRanges,
    tiles: Tiles | None,
    rows: Integers,
    places: Integers,
    out: NDArray[np.int32],
) -> int:
    """`places` holds, for each row that is not -1, which voxel to read and how many there are."""
    leases = no_leases(files)  # Nothing is mapped here, so there will be none to release.
    for slot, row in enumerate(rows):
        if row < 0:
            continue
        if tiles is None:
            if not read_into(out[slot], files, leases, ranges, row, places[slot, 0] * _VOXEL_BYTES):
                return int(row)
        else:
            voxels = np.empty(3 * places[slot, 1], np.uint32)
            if not read_frame(files, leases, ranges, tiles.zstd, row, voxels):
                return int(row)
            for axis in range(3):
                out[slot, axis] = voxels[3 * places[slot, 0] + axis]
    return ALL_READ
