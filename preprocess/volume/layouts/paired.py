"""`images/` beside `labels/` or `landmarks/`, matched by name. There may be several such sets, as under `train/`."""

from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.volume.cases import Case
from feedline.preprocess.volume.files import is_volume
from feedline.preprocess.volume.inventory import attach, cases_by_name, landmarks_among, volumes_among

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs"), "images"),
    **dict.fromkeys(("labels", "label", "masks", "segmentations"), "label"),
    "landmarks": "landmarks",
}
_SPLITS = {"train": "train", "training": "train", "val": "validation", "validation": "validation", "test": "test"}


def recognises(root: Path, files: list[Path]) -> bool:
    return any(len(roles) > 1 and "images" in roles for roles in _sets(root, files).values())


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[Case]:
    root = source.root
    result = list[Case]()
    used = set[Path]()
    for parent, roles in _sets(root, files).items():
        if "images" not in roles:
            continue
        volumes = volumes_among(*roles["images"], found)
        named = cases_by_name([Case(name, (image,)) for name, image in volumes], found)
        if "label" in roles and source.labels is None:
            attach(named, "label", volumes_among(*roles["label"], found), found)
        if "landmarks" in roles and source.landmarks is None:
            attach(named, "landmarks", landmarks_among(*roles["landmarks"]), found)
        for case in named.values():
            case.id = (parent / case.id).as_posix()
            case.split = _SPLITS.get(parent.name.lower())
        result += named.values()
        used.update(path for _, members in roles.values() for path in members)
    for path in files:
        if path not in used and is_volume(path):
            found.reject(path, "lies outside the folders of images and labels; move it into one, or remove it")
    return result


def _sets(root: Path, files: list[Path]) -> dict[Path, dict[str, tuple[Path, list[Path]]]]:
    """For each parent below the root, each role's folder and files."""
    sets: dict[Path, dict[str, tuple[Path, list[Path]]]] = {}
    for path in files:
        parts = path.relative_to(root).parts
        depth = next((depth for depth, part in enumerate(parts[:-1]) if part.lower() in _ROLES), None)
        if depth is not None:
            own = root.joinpath(*parts[: depth + 1])
            folder, members = sets.setdefault(Path(*parts[:depth]), {}).setdefault(_ROLES[own.name.lower()], (own, []))
            if folder == own:
                members.append(path)
    return sets
