"""A case is the files of one example: what a layout finds, and what conversion reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Discovery, Source, check_encodable, digest, size_and_time
from feedline.preprocess.volume.landmarks import Landmarks, read_landmarks
from feedline.preprocess.volume.readers import Image


@dataclass
class Case:
    id: str
    images: tuple[Image, ...]
    """Their channels follow one another."""
    label: Image | None = None
    landmarks: Path | Landmarks | None = None
    split: str | None = None
    facts: dict[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.images[0].path


@dataclass(frozen=True, slots=True)
class VolumeSource(Source):
    images: tuple[Image, ...] = ()
    label: Image | None = None
    landmarks: Landmarks | None = None
    content: str = ""
    """Digest of the landmarks, and of the size and time of every file."""

    @property
    def stamp(self) -> str:
        return digest([self.id, self.labels, self.content])

    def files(self) -> list[Path]:
        return [file for image in (*self.images, *filter(None, [self.label])) for file in image.files()]

    def moved(self, copies: Mapping[Path, Path]) -> Self:
        def move(image: Image) -> Image:
            return image._replace(path=copies.get(image.path, image.path))

        return replace(self, images=tuple(map(move, self.images)), label=self.label and move(self.label))


def add_cases(found: Discovery, cases: list[Case], landmark_space: str | None) -> None:
    """A case that lacks a label or landmarks, where others of its split have them, is rejected."""
    labelled = {case.split for case in cases if case.label}
    marked = {case.split for case in cases if case.landmarks}
    for case in cases:
        if not case.label and case.split in labelled:
            found.reject(case.path, "has no label map, unlike other volumes; add one, or remove the volume")
        elif not case.landmarks and case.split in marked:
            found.reject(case.path, "has no landmarks, unlike other volumes; add them, or remove the volume")
        else:
            try:
                found.sources.append(_source(case, landmark_space))
            except BadFile as error:
                found.reject(error.path, error.reason)


def _source(case: Case, landmark_space: str | None) -> VolumeSource:
    check_encodable(case.path, case.id)
    landmarks = read_landmarks(case.landmarks) if isinstance(case.landmarks, Path) else case.landmarks
    if landmarks and not landmarks.space:
        if landmark_space is None:
            raise ConfigError(
                f"{landmarks.path} does not say which coordinates its landmarks are in. "
                "Set `preprocess.source.landmark_space` to voxel, ras or lps."
            )
        landmarks = landmarks._replace(space=landmark_space)
    statuses = [
        [size_and_time(file) for file in _files(image)] for image in (*case.images, *filter(None, [case.label]))
    ]
    size = sum(size for files in statuses for size, _ in files)
    content = digest([statuses, len(case.images), landmarks and landmarks[1:]])
    source = VolumeSource(case.id, str(case.path), case.facts, size, 0, case.split, content=content)
    return replace(source, images=case.images, label=case.label, landmarks=landmarks)


def _files(image: Image) -> list[Path]:
    if not image.slices:
        size_and_time(image.path)  # Before a reader opens it to look for its data files.
    return image.files()
