"""Reads the audio of an utterance, wherever its layout found it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.python_source import SpooledSource
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.table import open_parquet
from feedline.preprocess.speech.packed_audio import Block, read_block, read_bytes, samples_in
from feedline.preprocess.speech.tarred import read_member
from feedline.preprocess.speech.utterances import Cell, Packed, ParquetCell, Span, TarMember, Utterance
from feedline.speech.audio.recording import LOWEST_RATE, DecodedAudio, read_recording
from feedline.speech.audio.samples import as_frames

TARGET_KEY = "target_audio"
"""Of the target in what a transform is given, where `target` is often a class."""
SPOOLED_TARGET = "feedline_target"
"""What the key that `columns.target` names is called in a Python source's work file."""
_SAME_LENGTH_SECONDS = 0.1


class _Unit(NamedTuple):
    audio: Any
    target: Any = None


def read_unit(source: Source) -> Any:
    """What `audio_of` and `target_of` take each example of a unit from."""
    if isinstance(source, SpooledSource):
        return source.arrays()
    assert isinstance(source, Utterance)
    target = source.target
    if isinstance(source.cell, Packed) and source.cell.is_gzipped:
        block = read_block(Path(source.path), source.cell)
        return _Unit(block, block if target and target.path == source.path else Block())
    return _Unit(_read(Path(source.path), source.cell), target and _read(Path(target.path), target.cell))


def audio_of(source: Source, content: Any, notes: list[str]) -> DecodedAudio:
    if not isinstance(source, Utterance):
        return from_samples(content.get("audio"), content.get("sample_rate"), source.path)
    recording = _recording(content.audio, Path(source.path), source.cell)
    return _cut(recording, source.span, source.path, source.id, notes)


def has_target(source: Source) -> bool:
    if isinstance(source, SpooledSource):
        return SPOOLED_TARGET in source.names
    return isinstance(source, Utterance) and source.target is not None


def target_of(source: Source, content: Any) -> DecodedAudio | None:
    """The second signal that is aligned with an example's audio, cut to the same span and channel."""
    if isinstance(source, SpooledSource) and has_target(source):
        return from_samples(content[SPOOLED_TARGET], content.get("sample_rate"), source.path, "columns.target")
    if not isinstance(source, Utterance) or not (target := source.target):
        return None
    recording = _recording(content.target, Path(target.path), target.cell)
    span = source.span
    if span.in_samples:  # They count at the audio's rate, which need not be the target's.
        span = _in_seconds(span, _recording(content.audio, Path(source.path), source.cell).rate)
    if recording.frames.shape[1] == 1:  # One clean signal serves every microphone of an array.
        span = span._replace(channel=None)
    return _cut(recording, span, target.path, source.id, [])  # The audio's own cut has been noted.


def _read(path: Path, cell: Cell | None) -> Any:
    """A recording, or a column of a Parquet row group."""
    if isinstance(cell, ParquetCell):
        with open_parquet(path) as file:
            return file.read_row_group(cell.group, [cell.column], use_threads=False).column(0)
    if isinstance(cell, Packed):
        return _from_pack(path, cell, Block())
    if isinstance(cell, TarMember):
        return read_recording(read_member(path, cell), f"{path}/{cell.name}")
    return read_recording(path)


def _recording(content: Any, path: Path, cell: Cell | None) -> DecodedAudio:
    if isinstance(cell, ParquetCell):
        return _from_cell(content[cell.row].as_py(), path, cell.row)
    if isinstance(cell, Packed) and isinstance(content, Block):
        return _from_pack(path, cell, content)
    assert isinstance(content, DecodedAudio)
    return content


def _from_pack(path: Path, cell: Packed, block: Block) -> DecodedAudio:
    name = f"{path}/{cell.name}"
    data = read_bytes(path, cell, block)
    if cell.encoding == "file":
        return read_recording(data, name)
    return from_samples(samples_in(data, cell.encoding, name), cell.rate, name)


def from_samples(audio: Any, rate: Any, name: object, key: str = "audio") -> DecodedAudio:
    try:
        frames = as_frames(audio)
        hertz = int(rate)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadFile(name, f"needs samples in `{key}` and their `sample_rate` ({error})") from None
    if hertz < LOWEST_RATE:
        raise BadFile(name, f"claims a sample rate of {hertz} Hz, too low for audio; correct it")
    return DecodedAudio(frames, hertz)


def _from_cell(value: Any, path: Path, row: int) -> DecodedAudio:
    parts = value if isinstance(value, dict) else {"bytes": value}
    if isinstance(parts.get("bytes"), bytes):
        return read_recording(parts["bytes"], path)
    if parts.get("array") is not None:
        return from_samples(parts["array"], parts.get("sampling_rate"), path)
    if parts.get("path"):
        return read_recording(locate(path, row + 1, str(parts["path"])))
    raise BadFile(path, "has a row without audio; fill it in, or remove the row")


def _in_seconds(span: Span, rate: int) -> Span:
    return span._replace(start=span.start / rate, end=span.end and span.end / rate, in_samples=False)


def _cut(recording: DecodedAudio, span: Span, path: str, example_id: str, notes: list[str]) -> DecodedAudio:
    if span == Span():
        return recording
    frames = recording.frames
    rate = recording.rate
    unit = "samples" if span.in_samples else "seconds"
    if span.in_samples:
        span = _in_seconds(span, rate)
    seconds = len(frames) / rate
    start = round(span.start * rate)
    stop = len(frames) if span.end is None else round(span.end * rate)
    if span.listed_seconds is not None:
        if span.end is not None and abs(span.end - seconds) <= span.max_overshoot:
            stop = len(frames)
        if stop >= len(frames) and abs(span.listed_seconds - seconds) > _SAME_LENGTH_SECONDS:
            notes.append(f"{CHECK}files whose length differs from their manifest's, stored as they decode")
    elif start >= len(frames) or stop > len(frames) + span.max_overshoot * rate:
        raise BadFile(
            path,
            f"has {seconds:.3f} s, and {example_id!r} runs from {span.start:g} s to {stop / rate:g} s; "
            f"correct the times, which are in {unit}, or replace the recording",
        )
    elif stop > len(frames):
        notes.append("segments clamped to the end of their recording")
    if span.channel is not None and span.channel >= frames.shape[1]:
        raise BadFile(path, f"has too few channels for {example_id!r}, which is on number {span.channel + 1}")
    part = frames[start:stop] if span.channel is None else frames[start:stop, span.channel, None]
    return recording if part.shape == frames.shape else replace(recording, frames=part, plain_flac=None)
