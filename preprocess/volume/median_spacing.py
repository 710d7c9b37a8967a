"""Finds the spacing that `spacing: median` stands for, by nnU-Net's rule."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from feedline.config.source import SourceSettings
from feedline.preprocess.preprocessor import Converted, Preprocessor
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.source import Source
from feedline.preprocess.transforms import Transforms
from feedline.preprocess.volume import geometry
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.scan import Scan, read_scan
from feedline.store.example import Example
from feedline.volume.config import THICK_SLICE_RATIO, VolumePreprocessSettings


class GridReader(Preprocessor):
    """Gives only each volume's shape and spacing. It runs in the workers, since a damaged file can crash a decoder."""

    kind = "volume"

    def __init__(self, settings: VolumePreprocessSettings) -> None:
        super().__init__(VolumePreprocessSettings())
        self._settings = settings.volume

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        """It reads the sources that `VolumePreprocessor` has found."""

    def read(self, source: Source) -> Scan:
        return read_scan(cast(VolumeSource, source).images[0])

    def convert(self, source: Source, content: Scan, transforms: Transforms) -> Converted:
        voxels = content.voxels
        affine = content.affine_by_pixdim() if self._settings.nifti_spacing == "pixdim" else content.affine
        if self._settings.orientation:
            voxels, affine = geometry.reorient(voxels, affine, self._settings.orientation)
        return Converted(Example(source.id, {}, {"grid": np.array([voxels.shape[:3], geometry.spacing_of(affine)])}))


def median_spacing(grids: NDArray[np.float64]) -> list[float]:
    """`grids` is [volumes, 2, 3]: shapes and spacings.

    Where slices are thick and few, the median would throw away much of the finer scans, so that axis gets the 10th
    percentile.
    """
    shape, spacing = np.median(grids, axis=0)
    thick = int(spacing.argmax())
    in_plane = np.delete(spacing, thick).max()
    is_few = THICK_SLICE_RATIO * shape[thick] < np.delete(shape, thick).min()
    if spacing[thick] > THICK_SLICE_RATIO * in_plane and is_few:
        spacing[thick] = max(np.percentile(grids[:, 1, thick], 10), in_plane)
    return [float(f"{length:.7g}") for length in spacing]  # Headers hold float32.
