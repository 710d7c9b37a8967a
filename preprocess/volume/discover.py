"""Detects how a collection of volumes is laid out and lists its examples. A new layout is a module in `LAYOUTS`."""

from pathlib import Path
from typing import Protocol

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError, DataError
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.sources.id_pattern import compile_id_pattern, label_from_ids
from feedline.preprocess.sources.walk import Listing, describe_files, list_files
from feedline.preprocess.volume.cases import Case, add_cases
from feedline.preprocess.volume.files import header_for, is_dicom, is_volume
from feedline.preprocess.volume.inventory import attach, cases_by_name, landmarks_among, volumes_among
from feedline.preprocess.volume.layouts import decathlon, folder, lists, paired, table
from feedline.preprocess.volume.listed import image_at

WHAT_IS_READ = "volumes as NIfTI, Analyze, MGZ, NRRD, MetaImage, DICOM or .npy"


class Layout(Protocol):
    def recognises(self, root: Path, files: list[Path]) -> bool: ...

    def cases(self, source: SourceSettings, files: list[Path], found: Discovery) -> list[Case]: ...


# Tried in this order, so the most general comes last.
LAYOUTS: dict[str, Layout] = {
    "csv": table,
    "lists": lists,
    "decathlon": decathlon,
    "nnunet": decathlon,
    "paired": paired,
    "folder": folder,
}


def names_volumes(path: Path) -> bool:
    """Whether this file is, or lists, volumes."""
    if path.suffix.lower() in table.SUFFIXES:
        return table.has_images(path)
    return (_is_image(path) and path.suffix != ".npy") or path.suffix.lower() in (".txt", ".lst", ".list")


def discover(source: SourceSettings, listing: Listing) -> Discovery:
    pattern = None if source.id_pattern is None else compile_id_pattern(source.id_pattern, ("subject",))
    found = Discovery()
    root = source.root
    files = [header_for(root)] * _is_image(root) if root.is_file() else listing.files(found.reject)
    for key in ("labels", "landmarks"):
        if (path := getattr(source, key)) and not path.exists():
            raise ConfigError(f"{path} does not exist. Check `preprocess.source.{key}`.")
    names = [source.layout.lower()] if source.layout else list(LAYOUTS)
    layout = next((LAYOUTS[name] for name in names if LAYOUTS[name].recognises(root, files)), None)
    if layout is None:
        raise DataError(
            f"{root} holds no volumes in the layouts looked for ({', '.join(names)}). "
            f"It has {describe_files(files)}. Give {WHAT_IS_READ}."
        )

    cases = cases_by_name(layout.cases(source, files, found), found)
    if not cases and not found.rejected:
        raise DataError(f"{root} names no volume. Check `preprocess.source`.")
    if source.labels and source.labels.is_dir():
        attach(cases, "label", volumes_among(source.labels, list_files(source.labels, found.reject), found), found)
    if source.landmarks and source.landmarks.is_dir():
        attach(cases, "landmarks", landmarks_among(source.landmarks, list_files(source.landmarks, found.reject)), found)
    if layout is not lists:
        _attach_single_files(source, list(cases.values()))
    _check_companions(source, list(cases.values()))
    add_cases(found, list(cases.values()), source.landmark_space)
    if pattern:
        label_from_ids(found, pattern)
    found.settle()
    return found


def _is_image(path: Path) -> bool:
    return is_volume(header_for(path)) or is_dicom(path)


def _attach_single_files(source: SourceSettings, cases: list[Case]) -> None:
    labels, landmarks = (path if path and path.is_file() else None for path in (source.labels, source.landmarks))
    if (labels or landmarks) and not (source.root.is_file() and _is_image(source.root)):
        raise ConfigError(
            f"{labels or landmarks} is a file, and only a list of images can be paired with it line by line. "
            "Give `preprocess.source.images` such a list, or name a folder of files named like the images."
        )
    for case in cases:
        case.label = image_at(labels) if labels else case.label
        case.landmarks = landmarks or case.landmarks


def _check_companions(source: SourceSettings, cases: list[Case]) -> None:
    for given, what in ((source.labels, "label"), (source.landmarks, "landmarks")):
        if given and cases and not any(getattr(case, what) for case in cases):
            raise DataError(
                f"no file in {given} is named like an image, such as {cases[0].id!r}. "
                "Rename them, or pair the files with two lists or a CSV."
            )
