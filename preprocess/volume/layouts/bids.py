"""BIDS: scans below `sub-LABEL/`, and their masks, usually below `derivatives/`.

A scan's id is its path, as in `folder`. No pattern can say which scan a mask is for: that depends on the entities,
the `key-value` parts of both names.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feedline.config.source import SourceSettings
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.volume.cases import VolumeSource, leave_own_labels
from feedline.preprocess.volume.files import is_volume, without_suffix
from feedline.preprocess.volume.label_values import classes_in_order, with_masks
from feedline.preprocess.volume.layouts import folder
from feedline.preprocess.volume.layouts.metadata import with_metadata
from feedline.preprocess.volume.mask_names import MASK_WORD
from feedline.preprocess.volume.matching import with_paths_in_stamp
from feedline.preprocess.volume.scan import Image

_SUBJECT = re.compile(r"(?:^|/)(sub-[^/_]+)/(?:[^/]+/)*\1_[^/]+$")
_DATATYPES = ("anat", "func", "dwi", "fmap", "perf", "pet")
_SIDECARS = (".json", ".bval", ".bvec", "_scans.tsv", "_sessions.tsv", "_events.tsv", "_dseg.tsv")
# A mask and its scan may differ in these entities. The others say what was scanned.
_PROCESSING = ("desc", "label", "seg", "atlas", "space")


class _BidsName(NamedTuple):
    entities: dict[str, str]
    words: list[str]
    """The parts that are no entity, such as T1w, then the last part."""
    datatype: str | None

    @classmethod
    def of(cls, path: Path) -> "_BidsName":
        *parts, last = without_suffix(path).name.split("_")
        entities = {key: value for key, _, value in (part.partition("-") for part in parts) if value}
        if entities.get("space") == "orig":
            del entities["space"]
        datatype = path.parent.name if path.parent.name in _DATATYPES else None
        return cls(entities, [*(part for part in parts if "-" not in part), last], datatype)

    @property
    def is_mask(self) -> bool:
        return bool(MASK_WORD.search(self.words[-1])) or self.words[-1].startswith(("lesion", "roi"))

    def fits(self, scan: "_BidsName", suffixes: set[str]) -> bool:
        """Whether this mask is for the scan. `suffixes` are those of all scans, such as T1w."""
        named = suffixes.intersection([*self.words, self.entities.get("space", "")])
        space = None if self.entities.get("space") in suffixes else self.entities.get("space")
        return (
            all(key in _PROCESSING for key, _ in self.entities.items() ^ scan.entities.items())
            and space == scan.entities.get("space")
            and (not named or scan.words[-1] in named)
            and (self.datatype == scan.datatype or not (self.datatype and scan.datatype))
        )


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    if isinstance(source.labels, Path) and not source.layout:
        return False  # Those are matched by name, wherever the images lie.
    volumes = [path for path in files if is_volume(path)]
    named = sum(bool(_SUBJECT.search(_below(source, path))) for path in volumes)
    return named > (0 if source.layout else len(volumes) / 2)


def subject_of(case: VolumeSource) -> str | None:
    match = _SUBJECT.search(case.id)
    return match[1] if match else None


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]:
    below = {path: _below(source, path) for path in files}
    unconverted = {path for path in files if "/sourcedata/" in below[path]}
    found.leave_unread(unconverted, "BIDS keeps unconverted data there; give it as a source of its own", warn=False)
    of_faces = {path for path in files if "_defacemask." in path.name}
    found.mark_clutter(of_faces)
    files = [path for path in files if path not in unconverted and path not in of_faces]
    names = {path: _BidsName.of(path) for path in files if is_volume(path) and _SUBJECT.search(below[path])}
    masks = {path: name for path, name in names.items() if name.is_mask}
    derived = {path for path in files if "/derivatives/" in below[path]}
    if all(path in derived or path in masks for path in names):  # The source is itself derived data.
        derived = set()
    if len(masks) == len(names):
        masks = {}
    found.leave_unread(
        (path for path in derived if is_volume(path) and path not in masks),
        "derived volumes; patterns in `preprocess.source.images` or `labels` would use them",
        warn=True,
    )
    result = folder.cases_among(source, [path for path in files if path not in derived and path not in masks], found)
    if source.labels:
        leave_own_labels(masks, found)
    elif masks:
        result = _with_labels(result, names, masks, source.root, found)
    found.mark_clutter(path for path in files if path.name.endswith(_SIDECARS) and not path.name.endswith(".mrk.json"))
    if (table := source.root / "participants.tsv") not in below:
        return result
    if not source.fields:
        found.leave_unread([table], "`preprocess.source.fields` would store its columns", warn=False)
        return result
    subjects = [subject_of(case) or "" for case in result]
    return with_metadata(result, subjects, table, "participant_id", found, has_splits=False)


def _below(source: SourceSettings, path: Path) -> str:
    return str(path).removeprefix(str(source.root))


def _with_labels(
    cases: list[VolumeSource], names: dict[Path, _BidsName], masks: dict[Path, _BidsName], root: Path, found: Discovery
) -> list[VolumeSource]:
    scans = {case.path: names.get(Path(case.path)) or _BidsName.of(Path(case.path)) for case in cases}
    suffixes = {name.words[-1] for name in scans.values()}
    by_subject: defaultdict[str | None, list[Path]] = defaultdict(list)
    for path, name in masks.items():
        by_subject[name.entities.get("sub")].append(path)
    fitting = {
        scan: [path for path in by_subject[name.entities.get("sub")] if masks[path].fits(name, suffixes)]
        for scan, name in scans.items()
    }
    used = {path for paths in fitting.values() for path in paths}
    found.mark_read(*used)
    found.leave_unread(
        masks.keys() - used,
        "masks whose names fit no scan; pair them with patterns in `preprocess.source.images` and `labels`",
        warn=True,
    )
    labelled = {scans[scan].words[-1] for scan, paths in fitting.items() if paths}
    classes = classes_in_order({masks[path].entities.get("label", "") for path in used})
    result = []
    for case in cases:
        paths = fitting[case.path]
        by_class = {masks[path].entities.get("label", ""): Image(path) for path in paths}
        if labelled and scans[case.path].words[-1] not in labelled:
            advice = "scans of a type that has no masks; a pattern in `preprocess.source.images` would use them"
            found.accounted_for.pop(case.path, None)
            found.leave_unread([Path(case.path)], advice, warn=True)
        elif not paths:
            result.append(case)
        elif len(by_class) < len(paths) or (len(classes) > 1 and "" in classes and len(paths) > 1):
            choices = " or ".join(path.name for path in paths[:3])
            found.reject(
                case.path, f"its label could be {choices}; choose with a pattern in `preprocess.source.labels`"
            )
        elif len(classes) > 1 and "" not in classes:
            result.append(with_paths_in_stamp(with_masks(case, by_class, classes), root))
        elif len(classes) > 1 and "" not in by_class:
            found.reject(
                case.path,
                f"its mask {paths[0].name} is of one class, and other scans have label maps; "
                "choose with a pattern in `preprocess.source.labels`",
            )
        else:
            result.append(with_paths_in_stamp(replace(case, label=Image(paths[0])), root))
    return result
