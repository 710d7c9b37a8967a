"""One utterance to one stored example: read its audio, cut out its span, resample it, and store it or its features."""

import tempfile
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from feedline.compiled import Floats, kernel
from feedline.compiled.floats import PCM_SCALE, for_kernel, store
from feedline.errors import BadFile, SetupError
from feedline.preprocess.preprocessor import Converted, Totals
from feedline.preprocess.sources.discovery import CHECK, LOSS, check_encodable
from feedline.preprocess.sources.labels import tidy
from feedline.preprocess.sources.source import Source
from feedline.preprocess.speech.reading import TARGET_KEY, audio_of, from_samples, target_of
from feedline.preprocess.speech.signal_checks import cancels_out, header_notes, level_notes
from feedline.preprocess.speech.speed_copies import speed_of
from feedline.preprocess.transforms import Transforms
from feedline.speech.audio.recording import DecodedAudio
from feedline.speech.audio.samples import Samples, change_speed, conform, to_float
from feedline.speech.config import SpeechSettings
from feedline.speech.features.mel import MelTransform, frame_count
from feedline.speech.stored import ARRAY_NAMES, TARGET_PREFIX
from feedline.store.example import Example, Payload

# Resampling and lossy codecs round lengths in their own ways.
_MOST_MISALIGNED_SECONDS = 0.025
_CANCELLED = (
    f"{CHECK}files whose channels have opposite signs, and cancel to near silence when they are mixed; "
    "set `preprocess.speech.channel: 0`"
)


def convert(
    source: Source, content: Any, transforms: Transforms, settings: SpeechSettings, mel: MelTransform
) -> Converted:
    """Bring the audio to one channel at the dataset's rate, and store it or its features."""
    notes = list[str]()
    texts = source.labels
    recording = audio_of(source, content, notes)
    notes += header_notes(recording)
    recordings = {"audio": recording}
    if target := target_of(source, content):
        recordings[TARGET_KEY] = target
    signals = {key: _conform(each, source, settings, notes) for key, each in recordings.items()}
    if transforms:
        if "speaker" in texts and source.fields.get("speaker"):  # A Python source gave it as a number.
            texts = texts | {"speaker": str(source.fields["speaker"])}
        given = {key: signal.copy() for key, signal in signals.items()}
        result = transforms({"id": source.id, **given, "sample_rate": settings.sample_rate, **texts})
        rate = result.get("sample_rate", settings.sample_rate)
        recordings |= {
            key: from_samples(result[key], rate, source.path, key) for key in ("audio", TARGET_KEY) if key in result
        }
        signals = {key: _conform(each, source, settings, notes) for key, each in recordings.items()}
        if "speaker" in result:
            result["speaker"] = "" if result["speaker"] is None else result["speaker"]
            if "speaker" in source.fields:  # That one would take precedence in the index.
                transforms.changes["speaker"] = tidy(str(result["speaker"]))
        texts = {key: tidy(str(value)) for key, value in (texts | result).items() if key in ("speaker", "text")}
        check_encodable(source.path, *texts.values())
    if TARGET_KEY in signals:
        signals[TARGET_KEY] = _aligned(signals[TARGET_KEY], len(signals["audio"]), source, settings, notes)
    speed = speed_of(source, settings.speeds)
    signals = {key: change_speed(signal, speed, settings.sample_rate) for key, signal in signals.items()}
    samples = signals["audio"]
    if not frame_count(len(samples), settings):
        raise BadFile(source.path, f"has {len(samples)} samples, too few for one of Kaldi's frames; remove it")
    if _CANCELLED not in notes:
        notes += level_notes(samples)  # After the transforms, which may have corrected it.

    stored = [_stored(signals[key], each, speed, source, settings, mel, notes) for key, each in recordings.items()]
    arrays = {
        prefix + ARRAY_NAMES[settings.store]: payload
        for prefix, (payload, _) in zip(("", TARGET_PREFIX), stored, strict=False)
    }
    totals = stored[0][1]
    lengths = {"samples": len(samples), "frames": int(totals["frames"][0])}
    return Converted(Example(source.id, {**dict(sorted(texts.items())), **lengths}, arrays), totals, notes)


def _stored(
    samples: Samples,
    recording: DecodedAudio,
    speed: float,
    source: Source,
    settings: SpeechSettings,
    mel: MelTransform,
    notes: list[str],
) -> tuple[Payload, Totals]:
    """One signal as it goes into the shard, and the sums of its features."""
    payload: Payload | None = None
    if settings.store != "logmel":
        untouched = recording.frames.dtype == np.int16 and recording.frames.shape == (len(samples), 1)
        untouched &= recording.rate == settings.sample_rate and speed == 1
        pcm = np.ascontiguousarray(recording.frames[:, 0]) if untouched else _quantise(samples, notes)
        samples = to_float(pcm)  # Statistics describe what the pipeline will see.
        payload = pcm
        if settings.store == "flac":
            payload = (untouched and recording.plain_flac) or _encode_flac(pcm, settings.sample_rate)

    features = mel(samples)
    halves = np.empty(features.shape, np.float16)
    sums, squares = _narrow_and_sum(features, for_kernel(halves))
    if not np.isfinite(squares).all():
        raise BadFile(source.path, "holds samples far outside ±1; scale it, or replace the file")
    totals = {"frames": np.array([len(features)], float), "sums": sums, "squares": squares}
    return halves if payload is None else payload, totals


def _aligned(target: Samples, length: int, source: Source, settings: SpeechSettings, notes: list[str]) -> Samples:
    if len(target) == length:
        return target
    if abs(len(target) - length) > _MOST_MISALIGNED_SECONDS * settings.sample_rate:
        seconds = np.divide([length, len(target)], settings.sample_rate)
        raise BadFile(source.path, f"has {seconds[0]:.3f} s, and its target {seconds[1]:.3f} s; give them one length")
    notes.append("targets cut or padded at their end, by a few samples, to the length of their audio")
    return np.pad(target[:length], (0, max(length - len(target), 0)))


def _conform(recording: DecodedAudio, source: Source, settings: SpeechSettings, notes: list[str]) -> Samples:
    if recording.rate != settings.sample_rate:
        notes.append(f"files resampled from {recording.rate} Hz")
    if recording.frames.shape[1] > 1:
        picked = f"files cut down to channel {settings.channel}"
        notes.append("files downmixed" if settings.channel == "mix" else picked)
        if settings.channel == "mix" and cancels_out(recording.frames):
            notes.append(_CANCELLED)
    return conform(recording.frames, recording.rate, settings, source.path)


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
        try:
            soundfile.write(file.name, pcm, rate, subtype="PCM_16")
        except soundfile.LibsndfileError as error:
            raise SetupError(f"cannot write {file.name} ({error}). Free some space there, or set TMPDIR.") from None
        return file.read()


@kernel()
def _narrow_and_sum(features: Floats, halves: NDArray[np.uint16]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    sums = np.zeros(features.shape[1])
    squares = np.zeros(features.shape[1])
    for frame in range(len(features)):
        values = features[frame]
        target = halves[frame]
        for mel in range(len(values)):
            store(target, mel, values[mel])
            value = np.float64(values[mel])
            sums[mel] += value
            squares[mel] += value * value
    return sums, squares
