"""NIfTI-1 and -2, Analyze and MGZ."""

import logging
import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK
from feedline.preprocess.volume.files import DATA_SUFFIXES, suffix_of, without_suffix
from feedline.preprocess.volume.geometry import voxels_apart
from feedline.preprocess.volume.scan import Affine, Scan, check_size, with_four_axes

_CHUNK_BYTES = 1 << 22
_UNITS = {1: "meter", 3: "micron"}


def data_files(path: Path) -> list[Path]:
    if not suffix_of(path).startswith(".hdr"):
        return []
    stem = without_suffix(path)
    options = (stem.with_name(stem.name + suffix) for suffix in (*DATA_SUFFIXES, ".IMG", ".mat"))
    return [option for option in options if option.exists()]


def read(path: Path) -> Scan:
    # nibabel logs each header field that it fixes, without naming the file.
    logger = logging.getLogger("nibabel.global")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        image = nibabel.load(path, mmap=False)
    finally:
        logger.disabled = was_disabled
    if not isinstance(image, nibabel.spatialimages.SpatialImage):
        raise BadFile(path, "holds surface data, not a volume; remove it")
    check_size(path, image.shape)
    voxels = with_four_axes(path, _stored_values(path, image.dataobj))
    slope = float(image.dataobj.slope)
    intercept = float(image.dataobj.inter)
    if (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float64) * slope + intercept
    scan = Scan(voxels, np.array(image.affine, np.float64))

    header = image.header
    if isinstance(image, nibabel.Nifti1Pair):
        scan.has_position = bool(header["sform_code"] or header["qform_code"])
        if header["sform_code"] and header["qform_code"] and _qform_disagrees(header, scan.affine, voxels.shape):
            scan.notes.append(f"{CHECK}files whose qform and sform disagree, read by the sform")
        scan.convert_unit(_UNITS.get(int(header["xyzt_units"]) % 8, "mm"))
    elif isinstance(image, nibabel.AnalyzeImage):
        scan.has_position = any(file.suffix == ".mat" for file in data_files(path))
    return scan


def _stored_values(path: Path, proxy: Any) -> NDArray[Any]:
    """Unlike nibabel, this reads on to the end of a compressed file, where its checksum is tested."""
    voxels = np.empty(math.prod(map(int, proxy.shape)), proxy.dtype)
    unread = voxels.view(np.uint8).data
    if not Path(proxy.file_like).exists():
        raise BadFile(path, f"is a header, and its {Path(proxy.file_like).name} is missing; put it back")
    # ISA-L inflates about three times as quickly as zlib.
    gzipped = str(proxy.file_like).lower().endswith((".gz", ".mgz"))
    with (igzip.IGzipFile if gzipped else nibabel.openers.ImageOpener)(proxy.file_like, "rb") as file:
        file.seek(proxy.offset)
        while len(unread) and (count := file.readinto(unread[:_CHUNK_BYTES])):
            unread = unread[count:]
        while file.read(_CHUNK_BYTES):
            pass
    if len(unread):
        raise BadFile(path, f"is cut short: {len(unread):,} bytes of its voxels are missing; replace it")
    return voxels.reshape(proxy.shape, order="F")


def _qform_disagrees(header: Any, sform: Affine, shape: tuple[int, ...]) -> bool:
    """By more than half a voxel at some corner."""
    try:
        return not voxels_apart(sform, header.get_qform(), shape) <= 0.5
    except (ValueError, nibabel.spatialimages.HeaderDataError):
        return True
