"""The images that a list or a table names."""

from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.sources.locate import short_names
from feedline.preprocess.volume.files import header_for, is_dicom, without_suffix
from feedline.preprocess.volume.readers import Image
from feedline.preprocess.volume.readers.dicom_series import series_in


def image_at(path: Path) -> Image:
    """A volume file, a DICOM file, or a folder with one DICOM series."""
    if not path.is_dir():
        return Image(path, (path,)) if is_dicom(path) else Image(header_for(path))
    try:
        members = sorted(member for member in path.iterdir() if not member.name.startswith(".") and is_dicom(member))
    except OSError as error:
        raise BadFile(path, f"the folder cannot be read ({error.strerror}); check its permissions") from None
    series = series_in(path, members) if members else []
    if len(series) != 1:
        raise BadFile(path, f"holds {len(series)} DICOM series; name a folder that holds exactly one, or a file")
    return series[0].image


def names_for(texts: list[str]) -> list[str]:
    return short_names([without_suffix(Path(text.replace("\\", "/"))) for text in texts])
