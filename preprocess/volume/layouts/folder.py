"""A folder with a volume in each file or DICOM series. A landmark file may lie beside its volume, under its name."""

import contextlib
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.volume.cases import VolumeSource, attach, cases_of, landmarks_among, volumes_among
from feedline.preprocess.volume.files import DECLARED_LANDMARK_SUFFIXES, is_dicom, is_volume, suffix_of
from feedline.preprocess.volume.landmarks import read_landmarks


def recognises(root: Path, files: list[Path]) -> bool:
    return any(map(is_volume, files)) or any(map(is_dicom, files))


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]:
    root = folder_of(source)
    # Folders of labels or landmarks may lie inside the source.
    files = [path for path in files if not {source.labels, source.landmarks} - {root} & set(path.parents)]
    named = cases_of(volumes_among(root, files, found), found)
    if source.landmarks is None:
        beside = [(name, path) for name, path in landmarks_among(root, files) if name in named]
        if not (source.landmark_space or any(_holds_points(path) for _, path in beside)):
            beside = [(name, path) for name, path in beside if suffix_of(path) in DECLARED_LANDMARK_SUFFIXES]
        attach(named, "landmarks", beside, found)
    return list(named.values())


def _holds_points(path: Path) -> bool:
    """A .txt beside a scan may just as well be notes."""
    with contextlib.suppress(BadFile):
        return suffix_of(path) not in DECLARED_LANDMARK_SUFFIXES and bool(read_landmarks(path))
    return False
