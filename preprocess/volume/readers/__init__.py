"""One module a family of formats. Each has `read`, and `data_files` for the files that a header points to."""

import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from feedline.errors import BadFile, FeedlineError, require_extra
from feedline.preprocess.volume import files
from feedline.preprocess.volume.scan import Scan

# Suffixes, our module, and the library that the `medical` extra brings for it.
_READERS = (
    (files.NIBABEL_SUFFIXES, "nifti", None),
    ((".npy",), "npy", None),
    (files.NRRD_SUFFIXES, "nrrd", "nrrd"),
    (files.METAIMAGE_SUFFIXES, "metaimage", "SimpleITK"),
)


class Image(NamedTuple):
    """A volume file, or a DICOM series."""

    path: Path
    slices: tuple[Path, ...] = ()
    """The files of a series, whose `path` is then its folder or its one file."""

    def files(self) -> list[Path]:
        return list(self.slices) or [self.path, *_reader(self).data_files(self.path)]


def read_scan(image: Image) -> Scan:
    reader = _reader(image)
    try:
        with warnings.catch_warnings(action="ignore"):  # Their messages can quote a header.
            scan: Scan = reader.read(image) if image.slices else reader.read(image.path)
    except (FeedlineError, MemoryError):
        raise
    except Exception as error:  # These libraries raise all sorts for a damaged file.
        cause = " ".join(str(error).strip().splitlines()[-1:])[:200] or type(error).__name__
        raise BadFile(image.path, f"is damaged or cut short ({cause}); replace it") from None
    axes = scan.affine[:3, :3]
    if not np.isfinite(scan.affine).all() or abs(np.linalg.det(axes)) <= 1e-6 * np.linalg.norm(axes, axis=0).prod():
        raise BadFile(image.path, "has no usable geometry: its axes are zero, parallel or not finite; fix its header")
    return scan


def _reader(image: Image) -> ModuleType:
    suffix = files.suffix_of(image.path)
    known = [("dicom", "pydicom")] if image.slices else [entry[1:] for entry in _READERS if suffix in entry[0]]
    if not known:
        raise BadFile(image.path, "is not in a format that feedline reads; convert it to NIfTI")
    name, library = known[0]
    if library:
        require_extra("medical", library, f"reading {image.path}")
    return importlib.import_module(f"{__name__}.{name}")
