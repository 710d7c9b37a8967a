"""Fills one array of a batch with patches, in the layout that the pipeline asks for."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers
from feedline.compiled.floats import for_kernel
from feedline.volume.augment.elastic import spline_weights
from feedline.volume.augment.filters import apply_filters, store_patches
from feedline.volume.augment.parameters import Patches
from feedline.volume.box import StoredArray
from feedline.volume.intensity import DtypeConversion, IntensityTerms
from feedline.volume.patches import Placement, cut_patches
from feedline.volume.stored import Rows, StoredVolumes
from feedline.volume.warp import Spline


class PatchLayout(NamedTuple):
    size: Integers
    """Along the patch's three axes. Those of a 2-D patch are its rows, its columns, and its one slice."""
    volume_axes: list[int]
    """The volume's axis for each of them."""
    is_2d: bool
    channels_first: bool

    @property
    def size_in_volume(self) -> Integers:
        return self.size[np.argsort(self.volume_axes)]

    @property
    def kernel_axes(self) -> list[int]:
        """The kernels work along rows of the last axis, so that of a 2-D patch's one slice goes first."""
        return [2, 0, 1] if self.is_2d else [0, 1, 2]

    def shape(self, rows: int, channels: int | None = None) -> tuple[int, ...]:
        space = self.size[: 2 if self.is_2d else 3].tolist()
        if channels is None:
            return (rows, *space)
        return (rows, channels, *space) if self.channels_first else (rows, *space, channels)

    def arranged(self, array: NDArray[Any]) -> NDArray[Any]:
        """[rows, X, Y, Z, C] in this layout."""
        array = array[:, :, :, 0] if self.is_2d else array
        return np.ascontiguousarray(np.moveaxis(array, -1, 1) if self.channels_first else array)


class Cutter:
    """The patches of one batch."""

    def __init__(self, volumes: StoredVolumes, layout: PatchLayout, rows: Rows, patches: Patches) -> None:
        self._volumes = volumes
        self._layout = layout
        self._patches = patches
        axes = layout.kernel_axes
        self._size = layout.size[axes].tolist()
        self.matrices = patches.matrices()
        matrices = np.ascontiguousarray(self.matrices[:, :, [*axes, 3]]) if layout.is_2d else self.matrices
        margins = np.zeros((len(rows), 3))
        self._spline = None
        if (displacement := patches.displacement) is not None:
            margins[:] = np.abs(displacement).max(axis=(1, 2, 3))[:, axes]
            in_volume = np.einsum("rvp,rijkp->rvijk", patches.linear, displacement)
            controls = in_volume.transpose(0, 1, *(2 + axis for axis in axes))
            weights = (spline_weights(np.arange(float(size)), size, controls.shape[2]).T for size in self._size)
            self._spline = Spline(*(np.ascontiguousarray(each, np.float32) for each in (controls, *weights)))
        regions = np.empty((0, 3, 5))
        if volumes.compressed:
            to_patch = np.linalg.inv(matrices)[:, :3]
            ends = np.stack([-margins, np.subtract(self._size, 1) + margins], axis=2) - to_patch[:, :, 3:]
            regions = np.ascontiguousarray(np.concatenate([to_patch[:, :, :3], ends], axis=2))
        self._placement = Placement(rows, matrices, margins, regions)

    def cut_labels(self, out: NDArray[Any]) -> None:
        conversion = DtypeConversion(np.empty(0, out.dtype), from_half=False, to_half=False, same_dtype=True)
        self._cut(self._volumes.labels, None, conversion, out, channels_first=False)

    def cut_values(
        self, stored: StoredArray, intensity: IntensityTerms, conversion: DtypeConversion, out: NDArray[Any]
    ) -> None:
        self._cut(stored, intensity, conversion, for_kernel(out), channels_first=self._layout.channels_first)

    def cut_for_filters(self, conversion: DtypeConversion, out: NDArray[Any]) -> NDArray[np.float32]:
        """The images as float32 [rows, C, X, Y, Z], in `out` itself if it has that form."""
        intensity = self._patches.intensity
        shape = (len(out), intensity.window.shape[1], *self._size)
        if out.dtype == np.float32 and (self._layout.channels_first or shape[1] == 1):
            images = out.reshape(shape)
        else:
            images = self._volumes.scratch.array("filters", shape, np.dtype(np.float32))
        conversion = conversion._replace(to_half=False, same_dtype=conversion.like.dtype == np.float32)
        streamed = ~np.any([parameters[..., 0] for _, parameters in self._patches.filters], axis=(0, 2))
        self._cut(self._volumes.images, intensity, conversion, images, channels_first=True, streamed=streamed)
        return images

    def filter(self, images: NDArray[np.float32], out: NDArray[Any]) -> None:
        numbers, parameters = map(np.array, zip(*self._patches.filters, strict=True))
        parameters[:, self._placement.rows < 0] = 0
        apply_filters(images, numbers, parameters, np.array(self._layout.kernel_axes))
        if not np.may_share_memory(images, out):
            is_planar = self._layout.channels_first or images.shape[1] == 1
            flat = images.reshape(*images.shape[:2], -1)
            store_patches(flat, is_planar, out.dtype == np.float16, for_kernel(out).reshape(len(out), -1))

    def _cut(
        self,
        stored: StoredArray,
        intensity: IntensityTerms | None,
        conversion: DtypeConversion,
        out: NDArray[Any],
        *,
        channels_first: bool,
        streamed: NDArray[np.bool_] | None = None,
    ) -> None:
        volumes = self._volumes
        shaped = out.reshape((len(out), -1, *self._size, 1) if channels_first else (len(out), 1, *self._size, -1))
        streamed = np.ones(len(out), bool) if streamed is None else streamed
        source = (volumes.store.files, stored, stored.tiles, volumes.room_for_tiles())
        volumes.read_with(cut_patches, *source, self._placement, self._spline, intensity, conversion, streamed, shaped)
