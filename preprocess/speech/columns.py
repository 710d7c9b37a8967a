"""Which column of a manifest holds the audio, the text, the times and so on."""

import re
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from feedline.config.source import Columns
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.split_names import is_split_name
from feedline.preprocess.sources.table import Table
from feedline.preprocess.spill.texts import hashes_of, is_among
from feedline.utils.formatting import column_name

Unit = Literal["seconds", "milliseconds", "samples"]

AUDIO_NAMES = (
    *("audio_filepath", "audio", "audio_path", "audio_file", "wav_filename", "wav_path", "wav"),
    *("file_path", "filepath", "file_name", "filename", "path", "file"),
)
_USUAL_NAMES = {
    "audio": AUDIO_NAMES,
    "text": ("text", "transcript", "transcription", "sentence", "normalized_text", "wrd"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "client_id"),
    "id": ("id", "utt_id", "utterance_id", "audio_id"),
    "split": ("split",),
    "start": ("start", "offset", "start_time"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
    # Columns of these names often hold something else, so their rows or the config decide.
    "channel": (),
    "target": (),
}
TARGET_NAMES = ("target", "target_audio")
USUAL_NAMES = frozenset(TARGET_NAMES).union(*_USUAL_NAMES.values())
_UNITS: dict[Unit, str] = {"seconds": "s|secs?|seconds", "milliseconds": "ms|msec|milliseconds", "samples": "samples?"}
_UNIT = rf"(_?[(\[]?({'|'.join(_UNITS.values())})[)\]]?)?"
_OTHER_NAMES = {
    "start": re.compile(rf"(start|begin|onset|offset)(_?time)?{_UNIT}"),
    "end": re.compile(rf"(stop|end)(_?time)?{_UNIT}"),
}
_OTHER_NAMES_OF_A_SPLIT = ("subset", "set", "partition")
# Row numbers, and what DeepSpeech, NeMo and SpeechBrain note for their own loaders.
_CLUTTER = re.compile(
    r"__index_level_\d+__|wav_filesize|shard_id|source_audio_offset|length|num_samples|\w+_(format|opts)"
)


def roles_by_name(columns: list[str], mapped: Columns) -> dict[str, str]:
    """The column for each of audio, text, speaker and so on that there is."""
    given = {role: column_name(name) for role, name in mapped if name}
    roles: dict[str, str] = {}
    for role, usual in _USUAL_NAMES.items():
        if role == "text" and roles.get("audio") == "wav":  # SpeechBrain's name, which elsewhere is for alignments.
            usual = (*usual, "words")
        names = [given[role]] if role in given else [name for name in usual if name not in given.values()]
        if present := [name for name in names if name in columns]:
            roles[role] = present[0]
    return roles


def roles_by_content(table: Table, roles: dict[str, str], mapped: Columns, *, can_cut: bool) -> dict[str, str]:
    """`roles`, and those of columns whose names leave a doubt that the rows settle."""
    roles = dict(roles)
    free = [name for name in table.columns if name not in roles.values()]
    for name in (name for name in _OTHER_NAMES_OF_A_SPLIT if name in free):
        are_splits = all(is_split_name(row.cells.get(name, "")) for row in table.rows)
        if are_splits and len({row.cells[name] for row in table.rows}) > 1:
            roles.setdefault("split", name)
    if not can_cut:
        return roles
    if "onset" in free and roles.get("start") == "offset" and "end" not in roles and not mapped.start:
        return roles | {"start": "onset", "end": "offset"}
    for role, pattern in _OTHER_NAMES.items():
        other = roles.get("end" if role == "start" else "start")
        for name in filter(pattern.fullmatch, () if role in roles else free):
            # Beside clips that are already cut, such columns tell where each came from.
            cuts = bool(other) or _differs_within_a_file(table, roles["audio"], name)
            if cuts and unit_in_name(other or name) == unit_in_name(name):
                roles.setdefault(role, name)
    return roles


def unit_in_name(column: str) -> Unit | None:
    """As in `start_ms`, `endtimems` or `stop_(s)`."""
    before = r".*([_(\[]|start|begin|set|stop|end|time)"
    return next((unit for unit, names in _UNITS.items() if re.fullmatch(rf"{before}({names})[)\]]?", column)), None)


def _differs_within_a_file(table: Table, audio: str, column: str) -> bool:
    return bool(has_several_values((row.cells.get(audio), row.cells.get(column)) for row in table.rows).any())


def has_several_values(pairs: Iterable[tuple[Hashable, Hashable]]) -> NDArray[np.bool_]:
    """For each pair of a key and a value, whether that key also comes with another value."""
    keys, values = hashes_of(chain.from_iterable(pairs)).reshape(-1, 2).T
    order = np.argsort(keys)
    is_change = (np.diff(keys[order]) == 0) & (np.diff(values[order]) != 0)
    return is_among(keys, keys[order[1:][is_change]])


def may_have_role(column: str) -> bool:
    """Whether `roles_by_content` looks at its cells."""
    is_time = any(pattern.fullmatch(column) for pattern in _OTHER_NAMES.values())
    return is_time or column in (*_OTHER_NAMES_OF_A_SPLIT, "channel")


def named_fields(found: Discovery) -> list[str]:
    """A column that `source.fields` names was a field before it could be more, and stays just that."""
    wanted = found.columns.wanted
    return list(map(column_name, wanted)) if isinstance(wanted, list) else []


def is_clutter(column: str) -> bool:
    return bool(_CLUTTER.fullmatch(column))


def as_clutter(columns: Iterable[str], found: Discovery) -> dict[str, str]:
    """For the `taken` of `FieldColumns.choose`, so that they are not named as unread. `fields: all` stores them."""
    return {} if found.columns.wanted == "all" else {f"clutter {name}": name for name in columns}
