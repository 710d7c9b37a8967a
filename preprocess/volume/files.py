"""Tells volume files from others, by name where that is possible."""

from pathlib import Path

NIBABEL_SUFFIXES = (".nii.gz", ".nii.bz2", ".nii", ".hdr.gz", ".hdr", ".mgz", ".mgh.gz", ".mgh")
NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
VOLUME_SUFFIXES = (*NIBABEL_SUFFIXES, *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES, ".npy")
# The voxels that belong to a .hdr.
DATA_SUFFIXES = (".img.gz", ".img")
UNSUPPORTED_SUFFIXES = (".brik", ".gipl", ".mnc", ".par", ".vti")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
DECLARED_LANDMARK_SUFFIXES = (".mrk.json", ".fcsv")
LANDMARK_SUFFIXES = (*DECLARED_LANDMARK_SUFFIXES, ".vtk", ".txt", ".csv", ".tsv")

_KNOWN = (*VOLUME_SUFFIXES, *DATA_SUFFIXES, *UNSUPPORTED_SUFFIXES, *DICOM_SUFFIXES, *LANDMARK_SUFFIXES)


def suffix_of(path: Path) -> str:
    """In lower case, and empty unless it is known here: DICOM files are often named by UIDs full of dots."""
    name = path.name.lower()
    return next((suffix for suffix in _KNOWN if name.endswith(suffix)), "")


def without_suffix(path: Path) -> Path:
    suffix = suffix_of(path)
    return path.with_name(path.name[: -len(suffix)]) if 0 < len(suffix) < len(path.name) else path


def is_volume(path: Path) -> bool:
    return suffix_of(path) in VOLUME_SUFFIXES


def is_dicom(path: Path) -> bool:
    if suffix := suffix_of(path):
        return suffix in DICOM_SUFFIXES
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def header_for(path: Path) -> Path:
    """The .hdr of an .img, and any other path as it is."""
    if suffix_of(path) not in DATA_SUFFIXES:
        return path
    stem = without_suffix(path)
    options = [stem.with_name(stem.name + suffix) for suffix in (".hdr", ".HDR", ".hdr.gz")]
    return next((option for option in options if option.exists()), options[0])


def is_image(path: Path) -> bool:
    return is_volume(header_for(path)) or is_dicom(path)
