"""The Medical Segmentation Decathlon, nnU-Net and AMOS: `imagesTr`, `labelsTr`, `imagesTs` and so on.

The Decathlon keeps a case's channels in one file, and nnU-Net in `CASE_0000`, `CASE_0001` and so on. The folders list
the cases, and stay right when one is added, so `dataset.json` is read only for nnU-Net's ignore label.
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.volume.cases import VolumeSource, attach, case_of, cases_of, leave_own_labels, volumes_among
from feedline.preprocess.volume.scan import Image
from feedline.utils.textfile import read_text

_PARTS = {"Tr": "train", "Val": "validation", "Va": "validation", "Ts": "test"}
_LARGEST_DESCRIPTION = 64_000_000


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(_below(source.root / f"images{part}", files) for part in _PARTS)


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]:
    def volumes(name: str) -> list[tuple[str, Image]]:
        return volumes_among(source.root / name, _below(source.root / name, files), found)

    images = {part: volumes(f"images{part}") for part in _PARTS}
    labels = {part: volumes(f"labels{part}") for part in _PARTS}
    names = {name for part in images.values() for name, _ in part}
    # A case number may have four digits too, but then a label has that very name.
    label_names = {name for part in labels.values() for name, _ in part}
    numbered = any(name.endswith("_0000") for name in names) and names.isdisjoint(label_names)
    channels = 1 + max(_split_channel(name)[1] for name in names) if numbered else 0
    if not source.layout:
        is_amos = all(name.startswith("amos_") for name in names)
        found.layout = "nnunet" if numbered else "amos" if is_amos else "decathlon"
    found.mark_clutter([source.root / "dataset.json"])
    ignore_label = _ignore_label(source.root / "dataset.json", found) if source.labels is None else None
    result: list[VolumeSource] = []
    for part, split in _PARTS.items():
        named = cases_of(images[part], found)
        if numbered:
            named = _join_channels(named, channels, found)
        if source.labels is None:
            attach(named, "label", labels[part], found)
        else:
            leave_own_labels((image.path for _, image in labels[part]), found)
        result += [replace(case, split=split, ignore_label=ignore_label) for case in named.values()]
    return result


def note_unused_ignore_label(source: SourceSettings, found: Discovery) -> None:
    """The label maps that a source names itself may be others than those that `dataset.json` describes."""
    if source.labels is not None and (value := _ignore_label(source.root / "dataset.json", Discovery())):
        found.notes[
            f"{CHECK}dataset.json gives {value} as the ignore label, which was not applied to "
            "`preprocess.source.labels`; if it holds for them, set `preprocess.volume.ignore_label`"
        ] += 1


def _ignore_label(path: Path, found: Discovery) -> int | None:
    """nnU-Net lists its labels by name, as in `"ignore": 4`. The Decathlon lists them by value, and has no such one."""
    if not path.is_file():
        return None
    try:
        content = json.loads(read_text(path, most_bytes=_LARGEST_DESCRIPTION))
        labels = content.get("labels") if isinstance(content, dict) else None
        names = {name.strip().lower(): value for name, value in labels.items()} if isinstance(labels, dict) else {}
        if "ignore" in names and not re.fullmatch(r"[1-9]\d{0,8}", str(names["ignore"])):
            raise BadFile(path, f"gives {names['ignore']!r:.40} as the ignore label; write a whole number above 0")
        return int(names["ignore"]) if "ignore" in names else None
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({error}); correct it"
    except BadFile as error:
        cause = f"it {error.reason}"
    found.notes[f"{CHECK}dataset.json was not read: {cause}. `preprocess.volume.ignore_label` can stand in for it"] += 1
    return None


def _below(folder: Path, files: list[Path]) -> list[Path]:
    return [path for path in files if path.is_relative_to(folder)]


def _split_channel(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_(00\d\d)", name)
    return (match[1], int(match[2])) if match else (name, -1)


def _join_channels(files: dict[str, VolumeSource], count: int, found: Discovery) -> dict[str, VolumeSource]:
    grouped: defaultdict[str, dict[int, Image]] = defaultdict(dict)
    for name, file in files.items():
        case, channel = _split_channel(name)
        grouped[case][channel] = file.images[0]
    joined = {}
    for case, images in grouped.items():
        if missing := [channel for channel in range(count) if channel not in images]:
            found.reject(images[min(images)].path, f"the channel {case}_{missing[0]:04} is missing; add it")
        elif -1 in images:
            found.reject(images[-1].path, "has no channel number, unlike the other files of its case; remove it")
        else:
            joined[case] = case_of(case, *(images[channel] for channel in range(count)))
    return joined
