"""The volumes and landmark files below a folder, by name."""

from collections import Counter, defaultdict
from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.volume import files as names
from feedline.preprocess.volume.cases import Case
from feedline.preprocess.volume.readers import Image
from feedline.preprocess.volume.readers.dicom_series import series_in

# What people add to an image's name to name its companion.
_TAILS = ("_seg", "_label", "_labels", "_mask", "_gt", "_landmarks", "-seg", "-label", "-mask", ".seg")


def name_of(root: Path, path: Path) -> str:
    return names.without_suffix(path).relative_to(root).as_posix()


def volumes_among(root: Path, files: list[Path], found: Discovery) -> list[tuple[str, Image]]:
    """Each volume file and DICOM series, named by its path below `root`."""
    volumes = [(name_of(root, path), Image(path)) for path in files if names.is_volume(path)]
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
        try:
            series = series_in(folder, members)
        except BadFile as error:
            found.reject(error.path, error.reason)
            continue
        below = folder.relative_to(root)
        for image, name in series:
            own = (below / name).as_posix() if len(series) > 1 else below.as_posix() if below.name else root.name
            volumes.append((own, image))
    return volumes


def landmarks_among(root: Path, files: list[Path]) -> list[tuple[str, Path]]:
    return [(name_of(root, path), path) for path in files if names.suffix_of(path) in names.LANDMARK_SUFFIXES]


def attach(
    cases: dict[str, Case], what: str, companions: list[tuple[str, Image]] | list[tuple[str, Path]], found: Discovery
) -> None:
    """Set the `label` or the `landmarks` of each case from the companion with its name."""
    matches: defaultdict[str, list[Image | Path]] = defaultdict(list)
    for name, companion in companions:
        options = [name, *(name[: -len(tail)] for tail in _TAILS if name.lower().endswith(tail))]
        owner = next((option for option in options if option in cases), None)
        if owner is not None:
            matches[owner].append(companion)
        elif not Path(name).name.lower().startswith(("readme", "licen")):
            found.reject(_path(companion), f"no image is named {name!r} to go with it; add the image, or remove this")
    for name, candidates in matches.items():
        if len(candidates) == 1:
            setattr(cases[name], what, candidates[0])
        else:
            rivals = " and ".join(_path(candidate).name for candidate in candidates)
            found.reject(cases.pop(name).path, f"its {what} could be {rivals}; keep one")


def cases_by_name(cases: list[Case], found: Discovery) -> dict[str, Case]:
    uses = Counter(case.id for case in cases)
    for case in cases:
        if uses[case.id] > 1:
            found.reject(case.path, f"duplicate id: {uses[case.id]} files would be {case.id!r}; keep one")
    return {case.id: case for case in cases if uses[case.id] == 1}


def _format(path: Path) -> str:
    return names.suffix_of(path).removesuffix(".gz").removesuffix(".bz2")


def _path(companion: Image | Path) -> Path:
    return companion if isinstance(companion, Path) else companion.path
