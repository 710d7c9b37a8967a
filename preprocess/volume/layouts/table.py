"""A CSV or TSV file with a row an example."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.split_names import split_in_cell
from feedline.preprocess.sources.table import Row, Table, find_header, read_table, table_suffix
from feedline.preprocess.volume.cases import VolumeSource, case_of, image_at, names_for
from feedline.preprocess.volume.files import DICOM_SUFFIXES, VOLUME_SUFFIXES, suffix_of
from feedline.preprocess.volume.landmarks import Landmarks, parse_point
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

# The names that each column may have, the plainest first.
_COLUMNS = {
    "image": ("image", "images", "image_path", "image_file", "volume", "path", "file", "filename"),
    "label": ("label", "labels", "label_path", "label_file", "mask", "mask_path", "seg", "segmentation"),
    "landmarks": ("landmarks", "landmark", "landmarks_path", "landmark_path", "landmark_file"),
    "id": ("id", "case", "case_id"),
    "subject": ("subject", "subject_id", "patient", "patient_id"),
    "split": ("split",),
}
_MAY_HOLD_CLASSES = ("label", "labels")
_LIKE_A_PATH = re.compile(r"[/\\]|\.[a-zA-Z]\w*$")
_CHANNEL = re.compile(r"image_?\d+")
# A column of paths under any other name may as well hold masks.
_MODALITY = re.compile(r"(t1(w|n|c|ce|gd)?|t2(w|f|star)?|flair|pd|dwi|adc|swi|dce|ct|cta|pet|mri?)(_path|_file)?")


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return source.root.is_file() and is_table(source.root)


def is_table(path: Path) -> bool:
    return table_suffix(path) in (".csv", ".tsv")


def has_images(path: Path) -> bool:
    head = read_head(path).lower()
    named = find_header(head.split("\n"), lambda columns: bool(set(_image_columns(columns)) - {"volume"}))
    return bool(named) or any(suffix in head for suffix in (*VOLUME_SUFFIXES, *DICOM_SUFFIXES))


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[VolumeSource]:
    path = source.root
    table = read_table(path, lambda columns: bool(_image_columns(columns)) or any(map(_MODALITY.fullmatch, columns)))
    channels = _channels(table, source, found) if table else []
    if table is None or not channels:
        raise DataError(
            f"{path} has no header with a column of images. Name it `image`, or `image_0`, `image_1` and so on for "
            "several channels; `label`, `landmarks`, `id`, `subject` and `split` are optional."
        )
    classes = [name for name in _MAY_HOLD_CLASSES if _holds_classes(path, table, name, channels[0], found)]
    targets = _target_columns(source, table)
    others = [name for name in table.columns if name not in (*classes, *targets)]
    columns = {role: next((name for name in names if name in others), "") for role, names in _COLUMNS.items()}
    taken = {role: column for role, column in columns.items() if column and role != "image"}
    taken |= {name: name for name in (*channels, *targets, *("xyz" if set("xyz") <= set(others) else ()))}
    chosen = found.columns.choose(table.columns, taken)
    chosen |= {name: name for name in classes if name not in chosen.values()}
    unused = [name for name in table.columns if name not in (*taken.values(), *chosen.values())]
    found.columns.leave_unread(
        [name for name in unused if _holds_volumes(table, name)],
        "they name volumes; call a further channel `image_1`, `image_2` and so on, and the label map `label`, "
        "or name the column in `preprocess.source.target`",
        warn=True,
    )
    # A lone `y` that is asked for as a field is no coordinate.
    axes = set("xyz") if set("xyz") <= set(others) else set("xyz") - set(chosen.values())
    result = []
    for row, name in zip(table.rows, names_for([row.cells.get(channels[0], "") for row in table.rows]), strict=True):
        with found.rejecting_bad_files():
            cells = {role: row.cells.get(column) if column else None for role, column in columns.items()}
            case = _case(path, row, name, channels, cells)
            if files_of_target := [row.cells[name] for name in targets if row.cells.get(name)]:
                if len(files_of_target) < len(targets):
                    raise BadFile(path, f"line {row.line} lacks a channel of its target; fill it in")
                case = replace(case, targets=tuple(image_at(locate(path, row.line, cell)) for cell in files_of_target))
            if not case.landmark_file and row.cells.keys() & axes:
                point = parse_point(path, row.line, [row.cells.get(axis, "") for axis in "xyz"])
                case = replace(case, landmarks=Landmarks(str(path), (point,), None))
            result.append(case.with_fields(found.columns.of_row(chosen, row.cells)))
    return result


def _target_columns(source: SourceSettings, table: Table) -> list[str]:
    names = [column_name(str(name)) for name in source.target or ()]
    if absent := [name for name in names if name not in table.columns]:
        raise ConfigError(
            f"{source.root} has no column {absent[0]!r}, which `preprocess.source.target` names. "
            f"Choose among: {', '.join(table.columns)}."
        )
    return names


def _channels(table: Table, source: SourceSettings, found: Discovery) -> list[str]:
    """The columns of images, then those that are named for a modality, such as `t2`, and are not kept as fields."""
    images = _image_columns(table.columns)
    further = [name for name in table.columns if _MODALITY.fullmatch(name) and _holds_volumes(table, name)]
    further = [name for name in further if name not in _target_columns(source, table)]
    if images and source.fields:
        further = [name for name in further if source.fields != ["all"] and name not in map(column_name, source.fields)]
    if further:
        channels = ", ".join(f"`{name}`" for name in (*images, *further))
        note = f"volumes whose channels are the columns {channels}"
        advice = "name the columns `image_0`, `image_1` and so on to choose them yourself"
        found.notes[f"{CHECK}{note}; {advice}" if images else note] += len(table.rows)
    return [*images, *further]


def _holds_volumes(table: Table, column: str) -> bool:
    cells = (row.cells.get(column, "").lower() for row in table.rows)
    return any(cell.endswith((*VOLUME_SUFFIXES, *DICOM_SUFFIXES)) for cell in cells)


def _holds_classes(path: Path, table: Table, column: str, images: str, found: Discovery) -> bool:
    """Whether a column of labels holds values such as 0 and 1, and not the paths of label maps."""
    rows = [row for row in table.rows if column in row.cells]
    distinct = {row.cells[column]: row for row in rows}
    if not rows or any(suffix_of(Path(cell)) for cell in distinct):
        return False
    if 2 * sum(bool(_LIKE_A_PATH.search(cell)) for cell in distinct) > len(rows):
        return False
    for cell, row in distinct.items():
        # The name of a DICOM folder has no suffix. A folder that holds the image itself is that of its class.
        with contextlib.suppress(BadFile):
            if cell not in Path(row.cells.get(images, "")).parts and image_at(locate(path, row.line, cell)).slices:
                return False
    if len(distinct) == len(rows) > 2 and all(re.search(r"[^-+\d.,eE]", cell) for cell in distinct):
        found.notes[f"{CHECK}cells under `{column}` that name no file, and were read as classes"] += len(rows)
    return True


def _image_columns(columns: list[str]) -> list[str]:
    numbered = sorted(filter(_CHANNEL.fullmatch, columns), key=lambda name: int(re.sub(r"\D", "", name)))
    if numbered:
        return [*(["image"] if "image" in columns else []), *numbered]
    return [name for name in _COLUMNS["image"] if name in columns][:1]


def _case(path: Path, row: Row, name: str, channels: list[str], cells: dict[str, str | None]) -> VolumeSource:
    if row.surplus:
        raise BadFile(path, f"line {row.line} has more cells than the header; put quotes around a cell with a comma")
    if empty := [column for column in channels if column not in row.cells]:
        raise BadFile(path, f"line {row.line} has nothing under `{empty[0]}`; fill it in, or remove the line")
    case = case_of(cells["id"] or name, *(image_at(locate(path, row.line, row.cells[key])) for key in channels))
    if label := cells["label"]:
        case = replace(case, label=image_at(locate(path, row.line, label)))
    if landmarks := cells["landmarks"]:
        case = replace(case, landmark_file=locate(path, row.line, landmarks))
    labels = {"subject": cells["subject"]} if cells["subject"] else {}
    return replace(case, labels=labels, split=split_in_cell(cells["split"], path, row.line))
