"""A case is the files of one example. The layouts find and match those files with these functions."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.sources.discovery import Discovery, check_encodable, size_and_time
from feedline.preprocess.sources.locate import short_names
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.split_names import split_folders
from feedline.preprocess.sources.walk import list_files
from feedline.preprocess.volume import files as names
from feedline.preprocess.volume.landmarks import Landmarks, read_landmarks
from feedline.preprocess.volume.mask_names import suggest_patterns
from feedline.preprocess.volume.readers.dicom_series import series_in
from feedline.preprocess.volume.scan import RTSTRUCT, SEG, Image
from feedline.volume.config import VolumeSettings

# What people add to an image's name to name its companion.
_COMPANION_ENDINGS = (
    *("_seg", "_segmentation", "_label", "_labels", "_mask", "_gt", "_landmarks"),
    *("-seg", "-label", "-mask", ".seg"),
)

Companions = Sequence[tuple[str, Image | Path]]
"""Label maps or landmark files, each with its name."""


class ClassMask(NamedTuple):
    """A file whose voxels above 0 belong to one class, such as an organ."""

    value: int
    """The class's value in the label map."""
    image: Image


@dataclass(frozen=True, slots=True)
class VolumeSource(Source):
    """One case. Its `path` is that of its first image."""

    images: tuple[Image, ...] = ()
    """Their channels follow one another."""
    label: Image | None = None
    masks: tuple[ClassMask, ...] = ()
    """In place of `label`. They are joined into one label map, and where they overlap the later one wins."""
    mask_classes: tuple[str, ...] = ()
    """The name of each mask's class."""
    ignore_label: int | None = None
    """As its corpus declares it, before `label_map`."""
    targets: tuple[Image, ...] = ()
    """Their channels follow one another too."""
    landmark_file: Path | None = None
    landmarks: Landmarks | None = None
    """Those of `landmark_file`, once it has been read, or those that a table holds itself."""

    @property
    def has_label_map(self) -> bool:
        return bool(self.label or self.masks)

    def stored_ignore_label(self, settings: VolumeSettings) -> int | None:
        if settings.ignore_label is not None or self.ignore_label is None:
            return settings.ignore_label
        return settings.label_map.get(self.ignore_label, self.ignore_label) or None

    def all_images(self) -> list[Image]:
        labels = [*([self.label] if self.label else []), *(mask.image for mask in self.masks)]
        return [*self.images, *labels, *self.targets]

    def files(self) -> list[Path]:
        return [file for image in self.all_images() for file in image.files()]

    def with_copies(self, copies: Mapping[Path, Path]) -> Self:
        def move(image: Image) -> Image:
            return image._replace(path=copies.get(image.path, image.path))

        masks = tuple(ClassMask(value, move(image)) for value, image in self.masks)
        images = tuple(map(move, self.images))
        targets = tuple(map(move, self.targets))
        return replace(self, images=images, label=self.label and move(self.label), masks=masks, targets=targets)


Cases = dict[str, VolumeSource]
"""By name."""


def case_of(name: str, *images: Image) -> VolumeSource:
    return VolumeSource(name, str(images[0].path), images=images)


def add_cases(found: Discovery, cases: list[VolumeSource], landmark_space: str | None) -> None:
    for case in cases:  # Even one that is rejected, which is then named once.
        found.mark_read(*filter(None, [case.landmark_file]))
        with contextlib.suppress(BadFile):
            found.mark_read(*(file for image in case.all_images() for file in _files(image)))
    for case in complete_cases(cases, found):
        with found.rejecting_bad_files():
            found.sources.append(_checked(case, landmark_space))


def complete_cases(cases: list[VolumeSource], found: Discovery) -> Iterator[VolumeSource]:
    """A case that lacks a label, a target or landmarks, where others of its split have them, is rejected."""
    labelled = {case.split for case in cases if case.has_label_map}
    with_targets = {case.split for case in cases if case.targets}
    marked = {case.split for case in cases if case.landmarks or case.landmark_file}
    for case in cases:
        if not case.has_label_map and case.split in labelled:
            found.reject(case.path, "has no label map, unlike other volumes; add one, or remove the volume")
        elif not case.targets and case.split in with_targets:
            found.reject(case.path, "has no target, unlike other volumes; add one, or remove the volume")
        elif not (case.landmarks or case.landmark_file) and case.split in marked:
            found.reject(case.path, "has no landmarks, unlike other volumes; add them, or remove the volume")
        else:
            yield case


def _checked(case: VolumeSource, landmark_space: str | None) -> VolumeSource:
    """The case with its landmarks read, and a digest of those and of the size and time of every file."""
    check_encodable(case.path, case.id)
    landmarks = read_landmarks(case.landmark_file) if case.landmark_file else case.landmarks
    if landmarks and not landmarks.space:
        if landmark_space is None:
            raise ConfigError(
                f"{landmarks.path} does not say which coordinates its landmarks are in. "
                "Set `preprocess.source.landmark_space` to voxel, ras or lps."
            )
        landmarks = landmarks._replace(space=landmark_space)
    statuses = [[size_and_time(file) for file in _files(image)] for image in case.all_images()]
    size = sum(size for files in statuses for size, _ in files)
    # Left out where they are empty, so that cases without them keep their stamps.
    further: list[Any] = [mask.value for mask in case.masks]
    further += filter(None, [case.content, case.targets and f"{len(case.targets)} targets"])
    further += [f"ignore {case.ignore_label}"] if case.ignore_label else []
    content = digest([statuses, len(case.images), landmarks and landmarks[1:], *further])
    return replace(case, size=size, landmarks=landmarks, content=content)


def _files(image: Image) -> list[Path]:
    if not image.slices:
        size_and_time(image.path)  # Before a reader opens it to look for its data files.
    return image.files()


def volumes_among(root: Path, files: list[Path], found: Discovery) -> list[tuple[str, Image]]:
    """Each volume file and DICOM series, named by its path below `root`."""
    volumes = [(_name_of(root, path), Image(path)) for path in files if names.is_volume(path)]
    # One name in two formats may be two volumes. The same file packed and unpacked is one, and stays a duplicate.
    formats = Counter(name for name, _ in {(name, _format(image.path)) for name, image in volumes})
    volumes = [(name + _format(image.path) if formats[name] > 1 else name, image) for name, image in volumes]

    slices: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        suffix = names.suffix_of(path)
        if suffix in names.UNSUPPORTED_SUFFIXES:
            found.reject(path, f"{suffix} is not a supported format; convert it to NIfTI")
        elif suffix in names.DATA_SUFFIXES and not names.header_for(path).exists():
            found.reject(path, f"holds voxels, and its header {names.header_for(path).name} is missing; put it back")
        elif names.is_dicom(path):
            slices[path.parent].append(path)
    for folder, members in slices.items():
        below = folder.relative_to(root)
        with found.rejecting_bad_files():
            series = series_in(folder, members, found)
            for name, image in series.items():
                own = (below / name).as_posix() if len(series) > 1 else below.as_posix() if below.name else root.name
                volumes.append((own, image))
    # Each now becomes part of a case, or of one that is rejected.
    found.mark_read(*(path for _, image in volumes if not image.is_seg for path in image.slices or [image.path]))
    return volumes


def landmarks_among(root: Path, files: list[Path]) -> list[tuple[str, Path]]:
    """Each file that may hold landmarks, named by its path below `root`."""
    return [(_name_of(root, path), path) for path in files if names.suffix_of(path) in names.LANDMARK_SUFFIXES]


def first_file(image: Image) -> Path:
    """Unlike its `path`, this tells a DICOM series from the others in its folder."""
    return image.slices[0] if image.slices else image.path


def companion_owners(name: str) -> list[str]:
    """The names that the image of a label map or a landmark file may have. The first is the file's own."""
    return [name, *(name[: -len(ending)] for ending in _COMPANION_ENDINGS if name.lower().endswith(ending))]


def leave_own_labels(paths: Iterable[Path], found: Discovery) -> None:
    """For the label maps of a layout, where the source names others."""
    found.leave_unread(paths, "label maps that `preprocess.source.labels` does not name", warn=False)


def with_folder_splits(cases: list[VolumeSource], root: Path) -> list[VolumeSource]:
    """Cases that all lie in folders such as train/ and test/ are in those splits."""
    paths = [first_file(case.images[0]) for case in cases]
    if not all(path.is_relative_to(root) for path in paths) or not (splits := split_folders(paths, root)):
        return cases
    if len(set(splits.values())) == 1:  # They are all `train` as it is, and a dataset's digest stays the same.
        return cases
    return [replace(case, split=splits[path]) for case, path in zip(cases, paths, strict=True)]


def attach(cases: Cases, what: str, companions: Companions, found: Discovery) -> None:
    """Set the `label` or the `landmarks` of each case from the companion with its name."""
    matches: defaultdict[str, list[Image | Path]] = defaultdict(list)
    for name, companion in companions:
        owner = next((option for option in companion_owners(name) if option in cases), None)
        if owner is not None:
            found.mark_read(_path(companion))
            matches[owner].append(companion)
        elif isinstance(companion, Image) and companion.is_seg:
            found.leave_unread(companion.files(), SEG, warn=True)
        elif not Path(name).name.lower().startswith(("readme", "licen")):
            found.reject(_path(companion), f"no image is named {name!r} to go with it; add the image, or remove this")
    for name, candidates in matches.items():
        if len(candidates) == 1:
            change: dict[str, Any] = {"label" if what == "label" else "landmark_file": candidates[0]}
            cases[name] = replace(cases[name], **change)
        else:
            choices = " and ".join(_path(candidate).name for candidate in candidates)
            found.reject(cases.pop(name).path, f"its {what} could be {choices}; keep one")


def with_companions(source: SourceSettings, named: Cases, found: Discovery, *, is_list: bool) -> list[VolumeSource]:
    """Add the label maps and landmarks that the source's settings name, unless a list has paired them by line."""
    paths: list[Path] = []
    if isinstance(folder := source.labels, Path) and folder.is_dir():
        # The images may lie in the same folder, and none is its own label.
        own = {path for case in named.values() for image in case.images for path in image.slices or [image.path]}
        labels = volumes_among(folder, [path for path in list_files(folder, found) if path not in own], found)
        attach(named, "label", labels, found)
        paths = [image.path for _, image in labels]
    if isinstance(folder := source.landmarks, Path) and folder.is_dir():
        attach(named, "landmarks", landmarks_among(folder, list(list_files(folder, found))), found)
    cases = list(named.values()) if is_list else _with_single_files(source, list(named.values()))
    if isinstance(source.labels, Path) and cases and not any(case.has_label_map for case in cases):
        refuse_dicom_annotations(found)
        raise _unmatched(source.labels, cases, paths)
    if isinstance(source.landmarks, Path) and cases and not any(case.landmarks or case.landmark_file for case in cases):
        raise _unmatched(source.landmarks, cases, [])
    return cases


def refuse_dicom_annotations(found: Discovery) -> None:
    """Where images or labels are missing, these files are the likely cause."""
    for path, unread in found.unread.items():
        if unread.advice in (RTSTRUCT, SEG):
            raise DataError(f"{path} is {unread.advice}.")


def cases_of(volumes: list[tuple[str, Image]], found: Discovery) -> Cases:
    """A case for each named volume."""
    return cases_by_name([case_of(name, image) for name, image in volumes], found)


def cases_by_name(cases: list[VolumeSource], found: Discovery) -> Cases:
    """Cases with the same name are rejected."""
    found.leave_unread((path for case in cases if case.images[0].is_seg for path in case.files()), SEG, warn=True)
    cases = [case for case in cases if not case.images[0].is_seg]
    uses = Counter(case.id for case in cases)
    for case in cases:
        if uses[case.id] > 1:
            found.reject(case.path, f"duplicate id: {uses[case.id]} files would be {case.id!r}; keep one")
    return {case.id: case for case in cases if uses[case.id] == 1}


def _name_of(root: Path, path: Path) -> str:
    return names.without_suffix(path).relative_to(root).as_posix()


def _format(path: Path) -> str:
    return names.suffix_of(path).removesuffix(".gz").removesuffix(".bz2")


def _path(companion: Image | Path) -> Path:
    return companion if isinstance(companion, Path) else companion.path


def image_at(path: Path) -> Image:
    """A volume file, a DICOM file, or a folder with one DICOM series."""
    if not path.is_dir():
        return Image(path, (path,)) if names.is_dicom(path) else Image(names.header_for(path))
    try:
        members = sorted(each for each in path.iterdir() if not each.name.startswith(".") and names.is_dicom(each))
    except OSError as error:
        raise BadFile(path, f"the folder cannot be read ({error.strerror}); check its permissions") from None
    series = series_in(path, members) if members else {}
    if len(series) != 1:
        raise BadFile(path, f"holds {len(series)} DICOM series; name a folder that holds exactly one, or a file")
    return next(iter(series.values()))


def names_for(texts: list[str]) -> list[str]:
    """An id for each path of a list."""
    return short_names([names.without_suffix(Path(text.replace("\\", "/"))) for text in texts])


def _with_single_files(source: SourceSettings, cases: list[VolumeSource]) -> list[VolumeSource]:
    """A source that is one image may name one label map and one landmark file to go with it."""
    labels = source.labels if isinstance(source.labels, Path) and source.labels.is_file() else None
    landmarks = source.landmarks if isinstance(source.landmarks, Path) and source.landmarks.is_file() else None
    if (labels or landmarks) and not (source.root.is_file() and names.is_image(source.root)):
        raise ConfigError(
            f"{labels or landmarks} is a file, and only a list of images can be paired with it line by line. "
            "Give `preprocess.source.images` such a list, or name a folder of files named like the images."
        )
    cases = [replace(case, label=image_at(labels)) for case in cases] if labels else cases
    return [replace(case, landmark_file=landmarks) for case in cases] if landmarks else cases


def _unmatched(folder: Path, cases: list[VolumeSource], labels: list[Path]) -> DataError:
    paths = [*(Path(case.path) for case in cases), *labels]
    root = Path(os.path.commonpath([folder, *paths]))
    patterns = suggest_patterns([path.relative_to(root).as_posix() for path in paths])
    advice = f"Set `path: {root}`, {patterns}" if patterns else "Rename them, or pair the files by patterns or a CSV"
    return DataError(f"no file in {folder} is named like an image, such as {cases[0].id!r}. {advice}.")
