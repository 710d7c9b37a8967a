"""One case in memory, and the steps that move all of it to another grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline.preprocess.volume import geometry
from feedline.preprocess.volume.geometry import Integers, Voxels
from feedline.preprocess.volume.intensity import Mask
from feedline.preprocess.volume.scan import Affine, check_size
from feedline.volume.config import ForegroundCrop
from feedline.volume.points import Points, moved

Move = Callable[[Voxels], Voxels]


@dataclass
class Volume:
    image: Voxels
    affine: Affine
    label: Voxels | None
    ignore_label: int | None
    target: Voxels | None
    points: Points
    missing: Mask | None = None
    """The voxels that were not finite."""

    @property
    def shape(self) -> Integers:
        return np.array(self.image.shape[:3])

    def labelled(self) -> Mask | None:
        if self.label is None:
            return None
        return np.asarray((self.label != 0) & (self.label != (self.ignore_label or 0)))

    def reorient(self, orientation: str) -> None:
        old = self.affine
        affine = geometry.reorient(self.image, old, orientation)[1]
        self._move(affine, lambda voxels: geometry.reorient(voxels, old, orientation)[0])

    def crop_foreground(self, settings: ForegroundCrop) -> None:
        """Labels and landmarks always stay inside."""
        above = self.image.min(axis=(0, 1, 2)) if settings.above is None else settings.above
        bright = self.image > above if self.missing is None else (self.image > above) & ~self.missing
        labelled = self.labelled()
        mask = np.any(bright, axis=3) if labelled is None else np.any(bright, axis=3) | labelled
        margin = np.ceil(settings.margin_mm / geometry.spacing_of(self.affine) - 1e-4).astype(np.int64)
        self._crop(*geometry.bounding_box(mask, self.points, margin))

    def resample(self, spacing: tuple[float, float, float], path: str) -> bool:
        """False if it has that spacing already."""
        grid = geometry.Resampling(self.image.shape, self.affine, spacing)
        if grid.axes:
            check_size(path, [*grid.shape, self.image.shape[3]])
            self._move(grid.affine, grid.nearest, grid.linear)
        return bool(grid.axes)

    def resize(self, size: tuple[int, int, int], path: str) -> bool:
        return self.resample(tuple(geometry.spacing_of(self.affine) * self.shape / size), path)

    def crop_centre(self, size: tuple[int, int, int]) -> bool:
        """Along the axes that are longer than `size`. True if labelled voxels or landmarks were cut off."""
        before = self._marks_inside()
        starts = np.maximum(self.shape - size, 0) // 2
        self._crop(starts, np.minimum(starts + size, self.shape))
        return self._marks_inside() < before

    def pad(self, size: tuple[int, int, int], path: str, *, with_minimum: bool) -> None:
        """On both sides, with zeros, or the image with each channel's minimum."""
        check_size(path, [*size, self.image.shape[3]])
        starts = (size - self.shape) // 2
        box = tuple(map(slice, starts, starts + self.shape))

        def padded(voxels: Voxels, fill: Voxels | int = 0) -> Voxels:
            result = np.full((*size, *voxels.shape[3:]), fill, voxels.dtype)
            result[box] = voxels
            return result

        image = self.image
        self._move(geometry.shifted(self.affine, -starts), padded)
        if with_minimum:
            self.image = padded(image, image.min(axis=(0, 1, 2)))

    def _marks_inside(self) -> int:
        labelled = self.labelled()
        points = ((self.points > -1) & (self.points < self.shape)).all(axis=1)
        return int(points.sum()) + (0 if labelled is None else int(np.count_nonzero(labelled)))

    def _crop(self, starts: Integers, stops: Integers) -> None:
        box = tuple(map(slice, starts, stops))
        self._move(geometry.shifted(self.affine, starts), lambda voxels: voxels[box])

    def _move(self, affine: Affine, move: Move, move_values: Move | None = None) -> None:
        """Go to another grid. `move_values` takes the place of `move` for the image and the target."""
        move_values = move_values or move
        self.points = moved(self.points, np.linalg.inv(affine) @ self.affine)
        self.affine = affine
        self.image = move_values(self.image)
        self.target = None if self.target is None else move_values(self.target)
        self.label = None if self.label is None else move(self.label)
        self.missing = None if self.missing is None else move(self.missing)
