"""The frames of one DICOM file, each with its place and its scaled values. Nothing else of the header is kept."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.volume.scan import check_size

# What orders the repeats of one position, most telling first.
_REPEAT_TAGS = ("EchoNumbers", "TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber")


class Frame(NamedTuple):
    position: NDArray[np.float64]
    """Of the first pixel, in LPS millimetres."""
    directions: NDArray[np.float64]
    """[2, 3]: along a row, and down a column."""
    spacing: NDArray[np.float64]
    """Along a row, and down a column."""
    thickness: float
    repeat_key: tuple[float, ...]
    pixels: NDArray[Any]
    """[rows, columns, samples]"""


def read_frames(path: Path) -> list[Frame]:
    header = pydicom.dcmread(path, force=True)
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise BadFile(path, "is a mosaic, with many slices tiled in one image; convert the series with dcm2niix")
    if header.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise BadFile(path, "holds palette colours, not measurements; remove it")
    count = int(header.get("NumberOfFrames") or 1)
    samples = int(header.get("SamplesPerPixel") or 1)
    check_size(path, (count, header.Rows, header.Columns, samples))
    own_groups = header.get("PerFrameFunctionalGroupsSequence") or [None] * count
    offsets = header.get("GridFrameOffsetVector")
    if count > 1 and (len(own_groups) != count or (own_groups[0] is None and not offsets)):
        raise BadFile(path, f"has {count} frames but no position for each, so it is no volume; remove it")
    shared = next(iter(header.get("SharedFunctionalGroupsSequence") or ()), None)
    pixels = _decode(path, header).reshape(count, header.Rows, header.Columns, samples)
    frames = [
        _frame(path, header, (own, shared), number, values)
        for number, (own, values) in enumerate(zip(own_groups, pixels, strict=True))
    ]
    if count > 1 and offsets:  # A dose grid.
        normal = np.cross(*frames[0].directions)
        shifts = (normal * (float(offset) - float(offsets[0])) for offset in offsets)
        frames = [frame._replace(position=frame.position + shift) for frame, shift in zip(frames, shifts, strict=True)]
    return frames


def _frame(path: Path, header: Any, groups: tuple[Any, Any], number: int, pixels: NDArray[Any]) -> Frame:
    def value(sequence: str, keyword: str) -> Any:
        """An enhanced file keeps it with the frame or with all frames, and a classic one at the top."""
        places = [*(group.get(sequence)[0] for group in groups if group and group.get(sequence)), header]
        return next((place.get(keyword) for place in places if place.get(keyword) not in (None, "")), None)

    position = value("PlanePositionSequence", "ImagePositionPatient")
    directions = value("PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = value("PixelMeasuresSequence", "PixelSpacing")
    if not (position and directions and spacing):
        raise BadFile(path, "gives no position, orientation or pixel spacing, so it is no slice of a volume; remove it")
    thickness = value("PixelMeasuresSequence", "SpacingBetweenSlices") or value(
        "PixelMeasuresSequence", "SliceThickness"
    )

    slope = value("PixelValueTransformationSequence", "RescaleSlope") or header.get("DoseGridScaling") or 1
    intercept = value("PixelValueTransformationSequence", "RescaleIntercept") or 0
    if header.get("ModalityLUTSequence"):
        pixels = pydicom.pixels.apply_modality_lut(pixels, header)
    elif (slope, intercept) != (1, 0):
        pixels = (pixels.astype(np.float64) * float(slope) + float(intercept)).astype(np.float32)

    indices = [value("FrameContentSequence", "DimensionIndexValues"), *(header.get(tag) for tag in _REPEAT_TAGS)]
    key = [float(part) for index in indices for part in np.ravel(index or 0)]
    return Frame(
        np.array(position, float),
        np.array(directions, float).reshape(2, 3),
        np.array(spacing, float)[::-1],
        abs(float(thickness or 1)),
        (*key, number),
        pixels,
    )


def _decode(path: Path, header: Any) -> NDArray[Any]:
    try:
        if "TransferSyntaxUID" not in header.file_meta:  # Old files without a preamble.
            header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        plugins = pydicom.pixels.get_decoder(header.file_meta.TransferSyntaxUID).available_plugins
        # GDCM comes last, because it can abort the process on a damaged stream.
        return np.asarray(pydicom.pixels.pixel_array(header, decoding_plugin=min(plugins, key=_preference, default="")))
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise BadFile(path, f"its pixels cannot be decoded ({cause}); replace it, or convert the series") from None


def _preference(plugin: str) -> int:
    return {"pillow": 1, "gdcm": 2}.get(plugin, 0)
