"""TED-LIUM and other corpora in NIST's STM: a line `FILE CHANNEL SPEAKER START END <LABELS> TEXT` for each segment."""

import re
from collections import defaultdict
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import composed
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.files import is_audio, numbered_lines
from feedline.preprocess.speech.utterances import Span, add_utterance, parse_seconds, segment_id

MARKER = ".stm"
_CHANNELS = {"1": 0, "a": 0, "2": 1, "b": 1}
_NOT_SPEECH = ("ignore_time_segment_in_scoring", "inter_segment_gap", "excluded_region")
# Labels are told from a tag such as <unk> by their commas. TED-LIUM's dev set has <F0_M> and <F0_F> instead.
_LABELS = re.compile(r"<([^<> ]*,[^<> ]*|[oO]|NA|[Ff]\d_[MFmf]|)>( |$)")
# The first releases keep what their aligner wrote: `<sil> the(2) {BREATH} end (Talk_2009-1.20-3.40-F0_M-S1)`.
_SIGN_OF_AN_ALIGNER = re.compile(r" <sil>|[^\W\d]\(\d\)|^(\S+) .* \(\1[-_][^ ()]*\)$")
_ALIGNER_TAG = re.compile(r"<sil>|\{[A-Z]+\}|(?<=\S)\(\d\)|(?<!\S)\([^ ()]*\)$")
_CLUTTER_FOLDERS = {"LM", "ctl", "doc"}
_CLUTTER_SUFFIXES = (".dic", ".glm", ".uem", ".pem")


def recognises(source: SourceSettings, files: FileList) -> bool:
    return any(map(_is_stm, files.with_endings(MARKER)))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    found.layout = "tedlium"
    root = folder_of(source)
    data = [path for path in files if _is_stm(path) or is_audio(path)]
    found.mark_clutter(path for path in set(files).difference(data) if _is_clutter(path.relative_to(root)))
    data = _legacy_if_any(data, root, found)
    audio: defaultdict[str, list[Path]] = defaultdict(list)
    for path in filter(is_audio, data):
        audio[composed(path.stem)].append(path)
    named = set()
    for stm in filter(_is_stm, data):
        found.mark_read(stm)
        split = split_of(stm.parent, root)
        with found.rejecting_bad_files():
            lines = [(number, line) for number, line in numbered_lines(stm) if not line.startswith(";;")]
            has_tags = any(_SIGN_OF_AN_ALIGNER.search(line) for _, line in lines)
            for number, line in lines:
                named.add(composed(line.split()[0]))
                with found.rejecting_bad_files():
                    _add(found, stm, number, _without_tags(line, found) if has_tags else line, audio, split)
    for path in (path for name, paths in audio.items() if name not in named for path in paths):
        found.reject(path, "has no transcript: no .stm file names it; add one, or remove the audio")


def _is_stm(path: Path) -> bool:
    return path.suffix.lower() == MARKER


def _is_clutter(relative: Path) -> bool:
    return relative.suffix.lower() in _CLUTTER_SUFFIXES or not _CLUTTER_FOLDERS.isdisjoint(relative.parts[:-1])


def _legacy_if_any(data: list[Path], root: Path, found: Discovery) -> list[Path]:
    """Release 3 offers the same talks three times over, and `legacy` has the usual splits."""
    legacy = [path for path in data if "legacy" in path.relative_to(root).parts]
    if not any(map(_is_stm, legacy)):
        return data
    talks = {path.stem for path in legacy}
    others = set(data).difference(legacy)
    way_out = "to read them instead, give their folder as `preprocess.source.path`"
    copies = [path for path in others if path.stem in talks]
    found.leave_unread(copies, f"they repeat the talks in legacy/; {way_out}", warn=False)
    found.leave_unread(
        others.difference(copies), f"only legacy/ is read, which lacks these talks; {way_out}", warn=True
    )
    return legacy


def _without_tags(line: str, found: Discovery) -> str:
    fields = line.split(" ", 5)
    text, count = _ALIGNER_TAG.subn("", "".join(fields[5:]))
    if count:
        found.notes["transcripts cleared of an aligner's tags, such as <sil>, {NOISE} and the (2) of a word"] += 1
    return " ".join([*fields[:5], *text.split()])


def _add(found: Discovery, stm: Path, number: int, line: str, audio: dict[str, list[Path]], split: str | None) -> None:
    fields = [*line.split(" ", 5), ""]
    if len(fields) < 6:
        raise BadFile(stm, f"line {number} is not `FILE CHANNEL SPEAKER START END TEXT`; correct it")
    name, channel, speaker, first, last, text = fields[:6]
    text = text[labels.end() :] if (labels := _LABELS.match(text)) else text
    if not text or text.lower() in _NOT_SPEECH or speaker.lower() in _NOT_SPEECH:
        found.notes["segments marked as holding no speech, left out"] += 1
        return
    if not (candidates := audio.get(composed(name))):
        raise BadFile(stm, f"line {number}: {name!r:.80} has no audio file; add it, or give the folder that holds both")
    nearest = max(candidates, key=lambda path: sum(a == b for a, b in zip(path.parts, stm.parts, strict=False)))
    span = Span(parse_seconds(first, stm, number), parse_seconds(last, stm, number), _CHANNELS.get(channel.lower()))
    example_id = segment_id(f"{name}-{channel}" if span.channel else name, span.start, span.end)
    add_utterance(found, example_id, nearest, text, speaker, split, span)
