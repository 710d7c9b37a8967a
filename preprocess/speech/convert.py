"""One audio file to one stored example."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.floats import PCM_SCALE, for_kernel, store
from feedline.config.speech import SpeechSettings
from feedline.errors import BadFile
from feedline.preprocess.recipe import LOSS, Converted, Source
from feedline.speech.audio import Samples, conform, read_recording, to_float
from feedline.speech.mel import Floats, MelTransform
from feedline.speech.stored import ARRAY_NAMES
from feedline.store.example import Example, Payload


def convert(source: Source, settings: SpeechSettings, transform: MelTransform) -> Converted:
    path = Path(source.path)
    recording = read_recording(path)
    samples = conform(recording.frames, recording.rate, settings, path)
    notes = []
    if recording.rate != settings.sample_rate:
        notes.append(f"files resampled from {recording.rate} Hz")
    if recording.frames.shape[1] > 1:
        notes.append(
            "files downmixed" if settings.channel == "mix" else f"files cut down to channel {settings.channel}"
        )

    payload: Payload | None = None
    if settings.store != "logmel":
        untouched = not notes and recording.frames.dtype == np.int16
        payload = pcm = recording.frames[:, 0] if untouched else _quantise(samples, notes)
        samples = to_float(pcm)  # Statistics describe what the pipeline will see.
        if settings.store == "flac":
            payload = (
                path.read_bytes() if untouched and recording.plain_flac else _encode_flac(pcm, settings.sample_rate)
            )

    features = transform(samples)
    halves = np.empty(features.shape, np.float16)
    sums, squares = _narrow_and_sum(features, for_kernel(halves))
    if not np.isfinite(squares).all():
        raise BadFile(path, "holds samples far outside ±1; scale it, or replace the file")
    labels: dict[str, str | int] = {
        **dict(sorted(source.labels.items())),
        "samples": len(samples),
        "frames": len(features),
    }
    example = Example(source.id, labels, {ARRAY_NAMES[settings.store]: halves if payload is None else payload})
    return Converted(example, {"frames": np.array([len(features)], float), "sums": sums, "squares": squares}, notes)


def _quantise(samples: Samples, notes: list[str]) -> NDArray[np.int16]:
    scaled = samples.astype(np.float64) * PCM_SCALE
    rounded = np.rint(scaled)
    if not np.array_equal(rounded, scaled):
        notes.append("files rounded to 16 bits")
    # Full scale, +1.0, is one step past the largest int16; that is rounding, not clipping.
    if np.abs(rounded).max() > PCM_SCALE:
        notes.append(f"{LOSS}files with peaks clipped to fit 16 bits")
    pcm: NDArray[np.int16] = np.clip(rounded, -PCM_SCALE, PCM_SCALE - 1).astype(np.int16)
    return pcm


def _encode_flac(pcm: NDArray[np.int16], rate: int) -> bytes:
    # A real file, because writing to memory goes through Python callbacks, which swallow Ctrl-C.
    with tempfile.NamedTemporaryFile(suffix=".flac") as file:
        soundfile.write(file.name, pcm, rate, subtype="PCM_16")
        return file.read()


@kernel()
def _narrow_and_sum(features: Floats, halves: NDArray[np.uint16]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    sums, squares = np.zeros(features.shape[1]), np.zeros(features.shape[1])
    for frame in range(len(features)):
        values, target = features[frame], halves[frame]
        for mel in range(len(values)):
            store(target, mel, values[mel])
            value = np.float64(values[mel])
            sums[mel] += value
            squares[mel] += value * value
    return sums, squares
