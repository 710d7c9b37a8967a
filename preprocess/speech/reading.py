"""Reads the audio of an utterance, wherever its layout found it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Source
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.python_source import SpooledSource
from feedline.preprocess.sources.table import open_parquet
from feedline.preprocess.speech.tarred import read_member
from feedline.preprocess.speech.utterances import ParquetCell, TarMember, Utterance
from feedline.speech.audio.recording import LOWEST_RATE, DecodedAudio, read_recording
from feedline.speech.audio.samples import as_frames

_SAME_LENGTH_SECONDS = 0.1


def read_unit(source: Source) -> Any:
    """A recording, the audio column of a Parquet row group, or the arrays of a Python source's example."""
    if isinstance(source, SpooledSource):
        return source.arrays()
    if isinstance(source, Utterance) and isinstance(source.cell, ParquetCell):
        with open_parquet(Path(source.path)) as file:
            return file.read_row_group(source.cell.group, [source.cell.column], use_threads=False).column(0)
    if isinstance(source, Utterance) and isinstance(source.cell, TarMember):
        return read_recording(read_member(Path(source.path), source.cell), f"{source.path}/{source.cell.name}")
    return read_recording(Path(source.path))


def audio_of(source: Source, content: Any, notes: list[str]) -> DecodedAudio:
    if not isinstance(source, Utterance):
        return from_samples(content.get("audio"), content.get("sample_rate"), source.path)
    if isinstance(source.cell, ParquetCell):
        return _from_cell(content[source.cell.row].as_py(), Path(source.path), source.cell.row)
    return _cut(content, source, notes)


def target_of(source: Source, content: Any, notes: list[str]) -> DecodedAudio | None:
    """The second signal that is aligned with an example's audio, cut to the same span."""
    return None


def from_samples(audio: Any, rate: Any, name: object) -> DecodedAudio:
    try:
        frames = as_frames(audio)
        hertz = int(rate)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadFile(name, f"needs samples in `audio` and their `sample_rate` ({error})") from None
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


def _cut(recording: DecodedAudio, source: Utterance, notes: list[str]) -> DecodedAudio:
    span = source.span
    frames = recording.frames
    rate = recording.rate
    if span.in_samples:
        span = span._replace(start=span.start / rate, end=span.end and span.end / rate)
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
            source.path,
            f"has {seconds:.3f} s, and {source.id!r} runs from {span.start:g} s to {stop / rate:g} s; "
            f"correct the times, which are in {'samples' if span.in_samples else 'seconds'}, or replace the recording",
        )
    elif stop > len(frames):
        notes.append("segments clamped to the end of their recording")
    if span.channel is not None and span.channel >= frames.shape[1]:
        raise BadFile(source.path, f"has too few channels for {source.id!r}, which is on number {span.channel + 1}")
    part = frames[start:stop] if span.channel is None else frames[start:stop, span.channel, None]
    return recording if part.shape == frames.shape else replace(recording, frames=part, plain_flac=None)
