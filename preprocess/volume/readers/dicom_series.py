"""Sorts DICOM files into series."""

import hashlib
import warnings
from collections import defaultdict
from pathlib import Path

from feedline.errors import BadFile, require_extra
from feedline.preprocess.volume.scan import Image

_TAGS = ["SeriesInstanceUID", "SeriesNumber", "SOPClassUID", "Rows"]


def series_in(folder: Path, files: list[Path]) -> dict[str, Image]:
    """The series among the DICOM files of one folder. Reports, directories and other files without an image are none.

    A series' name tells it from the others, and holds nothing of the header but the series' number.
    One unreadable file fails them all: it could be the first or last slice of any, and no gap would show.
    """
    require_extra("medical", "pydicom", f"reading the DICOM files in {folder}")
    members: defaultdict[str, list[Path]] = defaultdict(list)
    numbers = {}
    for path in files:
        try:
            header = _identify(path)
        except Exception:
            cause = f"{path.name} is not readable as DICOM, and may be a slice of a series here"
            raise BadFile(folder, f"{cause}; replace or remove it") from None
        if header:
            members[header[0]].append(path)
            numbers[header[0]] = header[1]
    series = {}
    for uid, paths in members.items():
        name = f"series-{numbers[uid]}-{hashlib.sha256(uid.encode()).hexdigest()[:8]}"
        series[name] = Image(folder if len(members) == 1 else paths[0], tuple(paths))
    return series


def _identify(path: Path) -> tuple[str, int] | None:
    import pydicom

    with warnings.catch_warnings(action="ignore"):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_TAGS)
        if "Rows" in header:
            return str(header.get("SeriesInstanceUID", "")), int(header.get("SeriesNumber") or 0)
        kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
        if "Image Storage" in kind.name or not kind.is_valid or (kind.name == kind and "SOPClassUID" not in header):
            raise ValueError("an image that ends within its header")
        return None
