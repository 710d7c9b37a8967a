"""Lhotse's manifests: recordings with supervisions, or cuts, which may be a Shar's. An example is a supervision."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.pipes import read_pipe
from feedline.preprocess.speech.records import JSON_SUFFIXES, column_of_key, read_records
from feedline.preprocess.speech.shar import SharShard, files_by_shard, is_shar
from feedline.preprocess.speech.utterances import Span, TargetAudio, Utterance, add_utterance, parse_seconds
from feedline.preprocess.spill.containers import SpillingDict
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

MARKER = "recordings and supervisions, cuts, or a Shar"
Record = dict[str, Any]
Located = tuple[Path, int, Record]
"""A record, with its manifest and line."""


class _Part(NamedTuple):
    example_id: str
    recording: Located
    supervision: Record
    offset: float
    """The time that the supervision counts from."""
    cut_id: str = ""


# A cut holds the keys of the others, and features those of a supervision, so they are tried in this order.
_ROLES = {
    "cuts": ('"supervisions"', '"duration"'),
    "recordings": ('"sources"', '"sampling_rate"'),
    "features": ('"num_features"', '"frame_shift"', '"storage_type"'),
    "supervisions": ('"recording_id"', '"start"', '"duration"'),
}
_SAME_SECONDS = 0.001
_STORED_FEATURES = (".lca", ".llc", ".h5", ".npy")
# The keys of a supervision that are read anyway, or that hold others.
_TAKEN = {key: key for key in ("id", "recording_id", "start", "duration", "channel", "text", "speaker", "alignment")}


def recognises(source: SourceSettings, files: FileList) -> bool:
    if any(name for role, name in source.columns if role != "target"):
        return False
    manifests = _with_roles(source.root, files)
    if source.columns.target:  # Only a Shar has a column to name.
        return any(role == "cuts" and '"shar"' in read_head(path) for path, role in manifests)
    return any(role in ("cuts", "recordings") for _, role in manifests)


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    found.layout = "lhotse"
    root = folder_of(source)
    manifests = _manifests(source.root, files)
    recordings = SpillingDict[Located](
        (str(record.get("id")), (path, line, record))
        for path in manifests["recordings"]
        for line, record in read_records(path, found)
    )
    # Cuts are made from the others, often with perturbed copies added.
    role = "supervisions" if recordings and manifests["supervisions"] else "cuts" if manifests["cuts"] else "recordings"
    supervised = SpillingDict[int]()
    folders = {folder: files_by_shard(folder) for folder in {path.parent for path in manifests[role]}}
    for path in manifests[role]:
        split = split_of(path, root)
        shard = SharShard(path, folders[path.parent], found)
        for line, record in read_records(path, found):
            try:
                if role == "cuts" and is_shar(record):
                    record["custom"] = (record.get("custom") or {}) | shard.custom(record["id"])
                for part in _parts(role, (path, line, record), recordings):
                    count = len(found.sources)
                    _add(found, part, split, (path, line), shard, source.columns.target)
                    if role == "cuts" and "id" in part.supervision and len(found.sources) > count:
                        _merge_repeat(found, str(part.supervision["id"]), supervised)
            except BadFile as error:
                found.reject(error.path, error.reason)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"is not a valid record of {role}, or its recording is not valid ({error!r:.80})"
                found.reject(path, f"line {line} {cause}; write it again")
        shard.account_for_tars()
    found.mark_read(*manifests[role], *manifests["recordings"])
    found.mark_clutter(manifests["features"])
    found.mark_clutter(path for path in files.with_endings(*_STORED_FEATURES) if path.suffix in _STORED_FEATURES)
    known = set[Path]().union(*manifests.values())
    unknown = (path for path in files.with_endings(*JSON_SUFFIXES) if path not in known)
    advice = "it is empty, or does not start as Lhotse's manifests do; write it again"
    found.leave_unread((path for path in unknown if any(name in path.name for name in _ROLES)), advice, warn=True)
    splits = {split_of(path, root) for path in manifests[role]}
    for other in {"cuts", "supervisions"} - {role}:
        advice = f"{role} are read instead; to read these {other}, give them as `preprocess.source.path`"
        for path in manifests[other]:
            found.leave_unread([path], advice, warn=split_of(path, root) not in {None, *splits})


def _merge_repeat(found: Discovery, supervision_id: str, supervised: SpillingDict[int]) -> None:
    """Each cut holds all of every supervision that it overlaps, so the last example may be one that came before.

    `supervised` has the place in `found.sources` of each supervision so far.
    """
    last = found.sources[-1]
    assert isinstance(last, Utterance)
    key = supervision_id, last.path, last.cell, last.span.channel, last.labels.get("text")
    last_place = len(found.sources) - 1
    if (place := supervised.setdefault(repr(key), last_place)) == last_place:
        return
    first = found.sources[place]
    assert isinstance(first, Utterance)
    if abs(first.span.start - last.span.start) > _SAME_SECONDS or _ends_differ(first.span, last.span):
        return
    found.sources[place] = replace(first, id=supervision_id)
    found.sources.pop()
    if first.split == last.split:
        found.notes["further cuts of a supervision, which is read once"] += 1
    else:  # Neither split is the obvious one, so both are rejected as duplicates.
        found.sources.append(replace(last, id=supervision_id))


def _ends_differ(one: Span, other: Span) -> bool:
    return abs((one.end or 0) - (other.end or 0)) > _SAME_SECONDS


def _manifests(root: Path, files: FileList) -> dict[str, list[Path]]:
    manifests: dict[str, list[Path]] = {role: [] for role in _ROLES}
    for path, role in _with_roles(root, files):
        manifests[role].append(path)
    return manifests


def _with_roles(root: Path, files: FileList) -> Iterator[tuple[Path, str]]:
    if root.is_file():  # One half of a pair stands for both.
        names = {root.name.replace("supervisions", "recordings"), root.name.replace("recordings", "supervisions")}
        files = FileList(root.with_name(name) for name in sorted({root.name, *names}))
    for path in files.with_endings(*JSON_SUFFIXES):
        head = read_head(path)
        fitting = [role for role, keys in _ROLES.items() if all(key in head for key in keys)]
        if fitting == ["features", "supervisions"] and '"custom"' in head:  # A supervision may hold features there.
            del fitting[0]
        if fitting:
            yield path, fitting[0]


def _parts(role: str, located: Located, recordings: Mapping[str, Located]) -> list[_Part]:
    """The examples of one record."""
    path, line, record = located
    if role == "recordings":
        return [_Part(record["id"], located, {"start": 0, "duration": record["duration"]}, 0)]
    if role == "supervisions":
        name = record["recording_id"]
        if isinstance(name, int | float | None) or not (recording := recordings.get(name)):
            raise BadFile(path, f"line {line}: no manifest has the recording {name!r:.80}; add it")
        return [_Part(record["id"], recording, record, 0)]
    if "recording" not in record:
        raise BadFile(path, f"line {line} is a mixed cut, or has no recording; save its audio with cuts.save_audios()")
    if not (supervisions := record["supervisions"]):
        supervisions = [{"start": 0, "duration": record["duration"], "channel": record["channel"]}]
    offset = parse_seconds(record["start"], path, line)
    home = (path, line, record["recording"])
    # A cut's own custom values hold for each of its supervisions.
    merged = [each | {"custom": (record.get("custom") or {}) | (each.get("custom") or {})} for each in supervisions]
    return [
        _Part((record if len(merged) == 1 else each)["id"], home, each, offset, record.get("id", "")) for each in merged
    ]


def _add(
    found: Discovery,
    part: _Part,
    split: str | None,
    place: tuple[Path, int],
    shard: SharShard,
    target_field: str | None,
) -> None:
    """`place` is the manifest and line of the supervision, while its recording may lie in another."""
    example_id, (listing, line, recording), supervision, offset, cut_id = part
    own_listing, own_line = place
    subject = f"line {line}: {example_id!r}"
    if changes := [step["name"] for step in recording.get("transforms") or () if step["name"] != "Resample"]:
        raise BadFile(listing, f"{subject} is changed by {changes[0]}; use `pipeline.augment` instead")
    wanted = supervision.get("channel")
    channels = [wanted] if isinstance(wanted, int) else wanted or recording["sources"][0]["channels"]
    origin = next((each for each in recording["sources"] if set(channels) <= set(each["channels"])), None)
    if origin is None or 1 < len(channels) < len(origin["channels"]):
        cause = f"has the channel {wanted!r:.40}, and needs the number of one, or all those of one file"
        raise BadFile(own_listing, f"line {own_line}: {example_id!r} {cause}; correct it")
    channel = origin["channels"].index(channels[0]) if len(channels) < len(origin["channels"]) else None
    name = origin["source"]
    if origin["type"] not in ("file", "shar"):
        if not (conversion := read_pipe(name) if origin["type"] == "command" else None):
            raise BadFile(listing, f"{subject} has a source of the type {origin['type']!r}; save it as a file")
        name = conversion[0]
        channel = channel if conversion[1] is None else conversion[1]

    start = parse_seconds(supervision["start"], own_listing, own_line) + offset
    if -_SAME_SECONDS < start < 0:  # A window's start and the way back from it are rounded apart.
        start = 0.0
    duration = parse_seconds(supervision["duration"], own_listing, own_line)
    whole = parse_seconds(recording["duration"], listing, line)
    span = Span(start, start + duration, channel)
    if abs(start) < _SAME_SECONDS and abs(duration - whole) < _SAME_SECONDS:
        span = Span(0, None, channel, whole)
    text = str(supervision.get("text") or "")
    speaker = str(supervision.get("speaker") or "")
    path, cell = (
        shard.audio("recording", cut_id) if origin["type"] == "shar" else (locate(listing, line, str(name)), None)
    )
    target = TargetAudio.at(*shard.audio(target_field, cut_id)) if target_field else None
    fields = _fields(found, supervision, target_field)
    add_utterance(found, str(example_id), path, text, speaker, split, span, cell, fields, target)


def _fields(found: Discovery, supervision: Record, target_field: str | None) -> FieldValues:
    """Of its own keys, such as gender and language, and of those under `custom`."""
    values = (supervision.get("custom") or {}) | supervision
    row = {column_of_key(key): value for key, value in values.items() if key != "custom"}
    taken = _TAKEN | {"target": column_name(target_field)} if target_field else _TAKEN
    return found.columns.of_row(found.columns.choose(row, taken), row)
