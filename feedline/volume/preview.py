"""Three slices through one patch of a batch, with its label and landmarks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from feedline.batch import Batch
from feedline.store.reader import Store
from feedline.utils.preview import PANEL_HEIGHT, Strip, greys
from feedline.volume.stored import StoredVolumes

_LABEL_COLOURS = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (204, 121, 167), (0, 114, 178)]
)
_LABEL_OPACITY = 0.45
_MARK_RADIUS = 5


def draw_slices(store: Store, batch: Batch, slot: int) -> Strip:
    volumes = StoredVolumes(store)
    row = int(batch["index"][slot])
    image = batch["image"][slot, ..., 0]
    is_2d = image.ndim == 2
    image = np.atleast_3d(image)
    label: Any = np.atleast_3d(batch["label"][slot]) if "label" in batch else np.zeros(image.shape, np.uint8)
    points = batch["landmarks"][slot][batch["landmark_mask"][slot]] if "landmarks" in batch else np.empty((0, 3))
    through = _voxel_to_show(label, points)
    spacing = np.linalg.norm(volumes.to_mm[row] @ batch["transform"][slot, :3, :3], axis=0)
    pixels_per_voxel = spacing * PANEL_HEIGHT / (spacing * image.shape).max()

    shades = greys(image)
    panels = []
    for axis in [2] if is_2d else range(3):
        others = [other for other in range(3) if other != axis]
        cut = _tinted(shades.take(through[axis], axis), label.take(through[axis], axis))
        width, height = np.maximum(np.rint(pixels_per_voxel * image.shape), 1).astype(int)[others].tolist()
        # The first remaining axis runs to the right, and the second upwards.
        panel = Image.fromarray(np.rot90(cut)).resize((width, height), Image.Resampling.NEAREST)
        for point in points:
            right, up = ((point + 0.5) * pixels_per_voxel)[others].tolist()
            in_slice = abs(point[axis] - through[axis]) <= 0.5
            ImageDraw.Draw(panel).circle((right, height - up), _MARK_RADIUS, "red" if in_slice else None, "red")
        panels.append(panel)
    caption = (
        f"{volumes.id_of(row)}: patch at {batch['origin'][slot].tolist()}, slices at {through}, "
        f"values {float(image.min()):.4g} to {float(image.max()):.4g}"
    )
    return Strip(caption, panels)


def _voxel_to_show(label: NDArray[Any], points: NDArray[Any]) -> list[int]:
    """The first landmark in the patch, else the slices with the most label, else the middle."""
    for point in np.rint(points).astype(int):
        if (point >= 0).all() and (point < label.shape).all():
            return list(point.tolist())
    if label.any():
        return [int(np.count_nonzero(label, axis=others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]
    return [length // 2 for length in label.shape]


def _tinted(shades: Any, label: NDArray[Any]) -> NDArray[np.uint8]:
    opacity = (label != 0)[:, :, None] * _LABEL_OPACITY
    colours = _LABEL_COLOURS[(label.astype(int) - 1) % len(_LABEL_COLOURS)]
    return np.asarray(shades[:, :, None] * (1 - opacity) + colours * opacity, np.uint8)
