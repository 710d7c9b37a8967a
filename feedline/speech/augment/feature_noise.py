"""Mixes noise into stored log-mels, by adding their energies, as Lhotse does."""

from typing import NamedTuple

import numpy as np

from feedline.compiled import Doubles, Floats, Integers, kernel, simd
from feedline.compiled.memory import address_of
from feedline.compiled.simd import VECTOR_BYTES, VECTOR_SIZE, broadcast
from feedline.errors import ConfigError
from feedline.speech.augment.settings import Noise
from feedline.speech.stored import StoredSpeech, open_speech
from feedline.store.files import ShardFiles
from feedline.store.ranges import CheckedRanges

# Keeps float32 sums exact enough, and in registers.
_VECTORS_A_SUM = 64


class Excerpts(NamedTuple):
    """A run of stored frames for each row of a batch. It starts over at the example's first frame if it must."""

    files: ShardFiles
    places: CheckedRanges
    """Of the whole examples. The size is 0 for a row that has none."""
    starts: Integers


class FeatureNoise:
    def __init__(self, step: Noise, speech: StoredSpeech) -> None:
        features = speech.feature_settings
        if step.dataset is None or features.changed("mfcc", "whisper", "spectrum", "log"):
            raise ConfigError(
                f"{speech.store.folder} stores features, and this `noise` acts on the waveform. Preprocess with "
                "`store: pcm` or `store: flac`, or to mix it into plain log-mels, give `noise.dataset`."
            )
        advice = f"Preprocess the noise with the same `preprocess.speech` as {speech.store.folder}."
        noise = open_speech(step.dataset, "noise.dataset", advice, speech.store.storage)
        ours, theirs = (each.feature_settings.model_dump(exclude={"channel"}) for each in (speech, noise))
        if differing := ["store"] * (noise.stored_as != "logmel") + [key for key in ours if ours[key] != theirs[key]]:
            raise ConfigError(f"`noise.dataset`: {step.dataset} differs from the speech in `{differing[0]}`. {advice}")
        self._step = step
        self.store = noise.store
        self._places = noise.store.ranges("features")
        self._frames = noise.store.index.numbers("frames")
        self._ends = self._frames.cumsum(dtype=float)

    def draw(self, draws: Doubles, lengths: Integers) -> tuple[Excerpts, Doubles]:
        """The excerpts, and each row's ratio of the noise's energy to its own."""
        step = self._step
        # By duration, as when icefall cuts its noise into pieces of one length.
        rows = np.searchsorted(self._ends, draws[:, 2] * self._ends[-1], side="right")
        available = self._frames[rows]
        starts = (draws[:, 3] * np.where(available < lengths, available, available - lengths + 1)).astype(np.int64)
        places = self._places.of_rows(rows, draws[:, 0] < step.probability)
        ratios = 10 ** (-(step.snr_db[0] + draws[:, 1] * (step.snr_db[-1] - step.snr_db[0])) / 10)
        return Excerpts(self.store.files, places, starts), ratios


@kernel(inner=True)
def mix_energies(speech: Floats, noise: Floats, count: int, ratio: float) -> None:
    """On the first `count` values of two flat arrays, which have room for a vector more. It overwrites both."""
    vectors = -(-count // VECTOR_SIZE)
    gain = broadcast(ratio * _to_energies(speech, count) / _to_energies(noise, count))
    ours = address_of(speech)
    theirs = address_of(noise)
    for at in range(0, vectors * VECTOR_BYTES, VECTOR_BYTES):
        simd.store_at(ours + at, simd.log(simd.load_at(ours + at) + gain * simd.load_at(theirs + at)))


@kernel(inner=True)
def _to_energies(values: Floats, count: int) -> float:
    """Returns their sum."""
    values[count : count + VECTOR_SIZE] = -np.inf
    lanes = np.empty(VECTOR_SIZE, np.float32)
    start = address_of(values)
    stop = start + 4 * count
    total = 0.0
    for first in range(start, stop, _VECTORS_A_SUM * VECTOR_BYTES):
        sums = broadcast(0)
        for at in range(first, min(first + _VECTORS_A_SUM * VECTOR_BYTES, stop), VECTOR_BYTES):
            energies = simd.exp(simd.load_at(at))
            simd.store_at(at, energies)
            sums = sums + energies
        simd.store_at(address_of(lanes), sums)
        for lane in range(VECTOR_SIZE):
            total += lanes[lane]
    return total
