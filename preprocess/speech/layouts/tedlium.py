"""TED-LIUM and other corpora in NIST's STM: a line `FILE CHANNEL SPEAKER START END <LABELS> TEXT` for each segment."""

import re
from collections import defaultdict
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.speech.files import is_audio, numbered_lines
from feedline.preprocess.speech.utterances import Span, add_utterance, parse_seconds, segment_id

MARKER = ".stm"
_CHANNELS = {"1": 0, "a": 0, "2": 1, "b": 1}
_NOT_SPEECH = ("ignore_time_segment_in_scoring", "inter_segment_gap", "excluded_region")
# Labels are told from a tag such as <unk> by their commas.
_LABELS = re.compile(r"<([^<> ]*,[^<> ]*|[oO]|NA|)>( |$)")


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(map(_is_stm, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    # Release 3 offers the same talks three times over, and `legacy` has the usual splits.
    legacy = [path for path in files if "legacy" in path.relative_to(source.root).parts]
    files = legacy if any(map(_is_stm, legacy)) else files
    audio: defaultdict[str, list[Path]] = defaultdict(list)
    for path in filter(is_audio, files):
        audio[path.stem].append(path)
    named = set()
    for stm in filter(_is_stm, files):
        split = split_of(stm.parent, source.root) if source.root.is_dir() else None
        with found.rejecting_bad_files():
            for number, line in numbered_lines(stm):
                if not line.startswith(";;"):
                    named.add(line.split()[0])
                    with found.rejecting_bad_files():
                        _add(found, stm, number, line, audio, split)
    for path in (path for name, paths in audio.items() if name not in named for path in paths):
        found.reject(path, "has no transcript: no .stm file names it; add one, or remove the audio")


def _is_stm(path: Path) -> bool:
    return path.suffix.lower() == MARKER


def _add(found: Discovery, stm: Path, number: int, line: str, audio: dict[str, list[Path]], split: str | None) -> None:
    fields = [*line.split(" ", 5), ""]
    if len(fields) < 6:
        raise BadFile(stm, f"line {number} is not `FILE CHANNEL SPEAKER START END TEXT`; correct it")
    name, channel, speaker, first, last, text = fields[:6]
    text = text[labels.end() :] if (labels := _LABELS.match(text)) else text
    if not text or text.lower() in _NOT_SPEECH or speaker.lower() in _NOT_SPEECH:
        found.notes["segments marked as holding no speech, left out"] += 1
        return
    if not audio.get(name):
        raise BadFile(stm, f"line {number}: {name!r:.80} has no audio file; add it, or give the folder that holds both")
    nearest = max(audio[name], key=lambda path: sum(a == b for a, b in zip(path.parts, stm.parts, strict=False)))
    span = Span(parse_seconds(first, stm, number), parse_seconds(last, stm, number), _CHANNELS.get(channel.lower()))
    example_id = segment_id(f"{name}-{channel}" if span.channel else name, span.start, span.end)
    add_utterance(found, example_id, nearest, text, speaker, split, span)
