"""Detects how a collection of volumes is laid out. A new layout is a module in `LAYOUTS`, or an entry of `CORPORA`."""

from pathlib import Path
from typing import Protocol

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError, DataError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.walk import describe_files
from feedline.preprocess.volume.cases import VolumeSource, cases_by_name, refuse_dicom_annotations, with_companions
from feedline.preprocess.volume.files import header_for, is_image
from feedline.preprocess.volume.layouts import bids, decathlon, folder, lists, paired, table
from feedline.preprocess.volume.layouts.corpora import CORPORA
from feedline.preprocess.volume.layouts.patterns import KEYS, PatternLayout

WHAT_IS_READ = "volumes as NIfTI, Analyze, MGZ, NRRD, MetaImage, DICOM or .npy"


class VolumeLayout(Protocol):
    def recognises(self, source: SourceSettings, files: list[Path]) -> bool: ...

    def cases(self, source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]: ...


# Tried in this order, so the most general comes last.
LAYOUTS: dict[str, VolumeLayout] = {
    "csv": table,
    "lists": lists,
    **CORPORA,
    "decathlon": decathlon,
    "nnunet": decathlon,
    "amos": decathlon,
    "paired": paired,
    "bids": bids,
    "folder": folder,
}


def names_volumes(path: Path) -> bool:
    """Whether this file is, or lists, volumes."""
    if table.is_table(path):
        return table.has_images(path)
    return (is_image(path) and path.suffix != ".npy") or path.suffix.lower() in (".txt", ".lst", ".list")


def find_cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]:
    """Each case of a source, with the files of its channels, its label map and its landmarks."""
    if source.root.is_file():
        files = [header_for(source.root)] if is_image(source.root) else []
    for key in ("labels", "landmarks"):
        if isinstance(path := getattr(source, key), Path) and not path.exists():
            raise ConfigError(f"{path} does not exist. Check `preprocess.source.{key}`.")
    # A table's `target` names columns.
    is_table = source.target and not source.patterns("images") and _choose_layout(source, files) == "csv"
    of_files = source.model_copy(update={"target": None}) if is_table else source
    patterns = PatternLayout(of_files, files, found) if any(map(of_files.patterns, KEYS)) else None
    if patterns and source.patterns("images"):
        found.layout = "patterns"
        cases = patterns.cases()
    else:
        found.layout = _choose_layout(source, files)
        layout = LAYOUTS[found.layout]
        if patterns and found.layout not in CORPORA:
            companions = patterns.files()
            files = [path for path in files if path not in companions]
        cases = layout.cases(source, files, found)
        cases = patterns.add_to(cases) if patterns else cases
    named = cases_by_name(cases, found)
    if not named and not found.rejected:
        refuse_dicom_annotations(found)
        raise DataError(f"{source.root} names no volume. Check `preprocess.source`.")
    return with_companions(source, named, found, is_list=found.layout == "lists")


def _choose_layout(source: SourceSettings, files: list[Path]) -> str:
    """The layout that the source names, or else the first that recognises its files."""
    names = [source.layout.lower()] if source.layout else list(LAYOUTS)
    for name in names:
        if LAYOUTS[name].recognises(source, files):
            return name
    raise DataError(
        f"{source.root} holds no volumes in the layouts looked for ({', '.join(names)}). "
        f"It has {describe_files(files)}. Give {WHAT_IS_READ}."
    )
