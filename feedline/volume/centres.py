"""Reads the voxels that foreground patches are centred on."""

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import ALL_READ, read_into
from feedline.volume.foreground import Foreground, foreground_places, sample_foreground
from feedline.volume.stored import Rows, StoredVolumes
from feedline.volume.tiles import Tiles, read_frame

_VOXEL_BYTES = 12


class StoredForeground:
    def __init__(self, volumes: StoredVolumes) -> None:
        self._volumes = volumes
        self._places = volumes.store.index.byte_ranges("foreground_frame" if volumes.compressed else "foreground")
        self.exists = self._places.size > 0
        self._bounds: dict[int, list[int]] = {}
        self._made: dict[int, Foreground] = {}

    def pick(self, rows: Rows, draws: Doubles, class_draws: Doubles | None) -> NDArray[np.int32]:
        """A voxel [3] for each row that is not -1: of the whole foreground, or of the class that is drawn."""
        voxels = np.zeros((len(rows), 3), np.int32)
        unread = rows.copy()
        places = np.zeros((len(rows), 2), np.int64)
        for slot in np.flatnonzero(rows >= 0).tolist():
            row = int(rows[slot])
            made = None if class_draws is None else self._made_for(row)
            bounds = np.cumsum([0, *made.counts]).tolist() if made else self._bounds_of(row)
            classes = len(bounds) - 2
            sample = 1 + int(class_draws[slot] * classes) if class_draws is not None and classes else 0
            place = bounds[sample] + int(draws[slot] * (bounds[sample + 1] - bounds[sample]))
            places[slot] = place, bounds[-1]
            if made:
                voxels[slot] = made.voxels[place]
                unread[slot] = -1
        volumes = self._volumes
        volumes.check_read(
            _read_voxels(volumes.store.files, self._places, volumes.images.tiles, unread, places, voxels)
        )
        return voxels

    def _bounds_of(self, row: int) -> list[int]:
        """Where each of the row's samples starts, and where the last one ends."""
        if row not in self._bounds:
            counts = self._volumes.store.index.summary("foreground_counts", row)
            self._bounds[row] = np.cumsum(
                [0, *(counts or [self._places.size[row] // _VOXEL_BYTES])], dtype=int
            ).tolist()
        return self._bounds[row]

    def _made_for(self, row: int) -> Foreground | None:
        """The samples that preprocessing makes, for a volume from a release that did not sample each class."""
        volumes = self._volumes
        if not volumes.labelled[row] or volumes.store.index.summary("foreground_counts", row):
            return None
        if row not in self._made:
            label = volumes.store.read("label", row)
            self._made[row] = sample_foreground(foreground_places(label, label, None), label.shape, label)
        return self._made[row]


@kernel(release_gil=True)
def _read_voxels(
    files: ShardFiles, ranges: ByteRanges, tiles: Tiles | None, rows: Integers, places: Integers, out: NDArray[np.int32]
) -> int:
    """`places` holds, for each row that is not -1, which voxel to read and how many there are."""
    for slot, row in enumerate(rows):
        if row < 0:
            continue
        if tiles is None:
            offset = ranges.offset[row] + places[slot, 0] * _VOXEL_BYTES
            if not read_into(out[slot], files, ranges.shard[row], offset):
                return int(row)
        else:
            voxels = np.empty(3 * places[slot, 1], np.uint32)
            if not read_frame(files, ranges, tiles.zstd, row, voxels):
                return int(row)
            for axis in range(3):
                out[slot, axis] = voxels[3 * places[slot, 0] + axis]
    return ALL_READ
