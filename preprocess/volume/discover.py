"""Detects how a collection of volumes is laid out. A new layout is a module in `LAYOUTS`."""

from pathlib import Path
from types import ModuleType

from feedline.config.source import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.sources.walk import describe_files
from feedline.preprocess.volume.files import is_image
from feedline.preprocess.volume.layouts import decathlon, folder, lists, paired, table

WHAT_IS_READ = "volumes as NIfTI, Analyze, MGZ, NRRD, MetaImage, DICOM or .npy"


# Tried in this order, so the most general comes last.
LAYOUTS: dict[str, ModuleType] = {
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
    return (is_image(path) and path.suffix != ".npy") or path.suffix.lower() in (".txt", ".lst", ".list")


def choose_layout(source: SourceSettings, files: list[Path]) -> ModuleType:
    """The layout that the source names, or else the first that recognises its files."""
    names = [source.layout.lower()] if source.layout else list(LAYOUTS)
    for name in names:
        if LAYOUTS[name].recognises(source.root, files):
            return LAYOUTS[name]
    raise DataError(
        f"{source.root} holds no volumes in the layouts looked for ({', '.join(names)}). "
        f"It has {describe_files(files)}. Give {WHAT_IS_READ}."
    )
