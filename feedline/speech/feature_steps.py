"""What happens to one example's features on the way into a batch: noise, normalisation, time warp and masks.

Each example goes through all of them while it is in the cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import convert_row, copy_row, load
from feedline.compiled.memory import array_at, fence
from feedline.compiled.simd import VECTOR_SIZE
from feedline.errors import ConfigError
from feedline.plan.order import AUGMENT, uniforms
from feedline.plan.plan import BatchIndices
from feedline.speech.augment.feature_noise import Excerpts, FeatureNoise, mix_energies
from feedline.speech.augment.settings import SpeechAugmentStep
from feedline.speech.augment.spec_augment import Masks, MaskSampler, apply_masks
from feedline.speech.augment.time_warp import draw_warps, warp_time
from feedline.speech.features.normalization import normalize, normalize_utterance
from feedline.speech.stored import StoredSpeech
from feedline.store.files import ALL_READ
from feedline.store.gather import zero
from feedline.store.native import Leases, mapped_address, no_leases, read_into, release

_NOTHING = np.empty(0, np.float32)


class RowSteps(NamedTuple):
    """The settings, and what was drawn for each row of one batch."""

    mean: Floats
    scale: Floats
    """Both are empty without normalisation by the corpus."""
    per_utterance: bool
    warps: Integers
    masks: Masks
    masks_hold_mean: bool
    pads: bool
    """Whether the rest of a row must be set to zero."""


class FeatureSteps:
    def __init__(
        self, speech: StoredSpeech, augment: list[SpeechAugmentStep], normalization: str, seed: int, width: int | None
    ) -> None:
        """`width` is that of features other than the dataset's own, to which its statistics do not apply."""
        self._seed = seed
        mean, std = speech.statistics() if width is None else np.zeros((2, width), np.float32)
        self.mean = mean if normalization == "corpus" else _NOTHING
        self.scale = np.reciprocal(std) if normalization == "corpus" else _NOTHING
        self.per_utterance = normalization == "utterance"
        self.spec_augments = [step.spec_augment for step in augment if step.spec_augment]
        # A mask holds the corpus mean, which normalisation turns into zero.
        self.fill = mean if normalization == "none" else np.zeros_like(mean)
        self.sample_masks = MaskSampler(self.spec_augments, seed, self.fill)
        if len(fills := {step.fill for step in self.spec_augments}) > 1:
            raise ConfigError("`pipeline.augment` has `spec_augment` with two values of `fill`. Give them one.")
        self._masks_hold_mean = "utterance" in fills or bool(fills and width)

        # A step's position in the whole list seeds its random numbers.
        self._warp = _only(
            [(number, step.time_warp) for number, step in enumerate(augment) if step.time_warp], "time_warp"
        )
        noises = [(number, step.noise) for number, step in enumerate(augment) if step.noise]
        noise = _only(noises, "noise") if speech.stored_as == "logmel" else None
        self._noise = noise and (noise[0], FeatureNoise(noise[1], speech))

    def draw(self, indices: BatchIndices, lengths: NDArray[np.int32], *, pads: bool) -> RowSteps:
        warps = np.zeros((len(lengths), 2), np.int64)
        if self._warp:
            warps = draw_warps(self._warp[1], self._draws(self._warp[0], indices), lengths)
        masks = self.sample_masks(indices, lengths)
        return RowSteps(self.mean, self.scale, self.per_utterance, warps, masks, self._masks_hold_mean, pads)

    def for_target(self, steps: RowSteps) -> RowSteps:
        """A target only stays aligned."""
        return RowSteps(_NOTHING, _NOTHING, False, steps.warps, self.sample_masks.none, False, True)

    def gather(
        self,
        speech: StoredSpeech,
        stored: Excerpts,
        lengths: NDArray[np.int32],
        steps: RowSteps,
        out: NDArray[Any],
        noisy: BatchIndices | None,
    ) -> None:
        """Fill `out` [rows, frames, mels] from stored features. They get noise only if `noisy` names the batch."""
        noise = stored  # Never read, since there are no ratios.
        ratios = np.empty(0)
        if self._noise and noisy:
            noise, ratios = self._noise[1].draw(self._draws(self._noise[0], noisy), lengths.astype(np.int64))
        noise_store = self._noise[1].store if self._noise else speech.store
        failed = ALL_READ

        def read_noise() -> int:
            nonlocal failed
            failed, noise_failed = _gather(stored, lengths, noise, ratios, steps, out)
            return noise_failed

        def read_speech() -> int:
            noise_store.read_with(read_noise)
            return failed

        # One kernel reads from both datasets, and each recovers from its own failures.
        speech.store.read_with(read_speech)

    def _draws(self, number: int, indices: BatchIndices) -> Doubles:
        return uniforms((self._seed, indices.epoch, AUGMENT, number), indices.items, 4)


def _only(steps: list[tuple[int, Any]], name: str) -> tuple[int, Any] | None:
    if len(steps) > 1:
        raise ConfigError(f"`pipeline.augment` has `{name}` twice, perhaps once in a preset. Keep one.")
    return steps[0] if steps else None


@kernel(release_gil=True)
def write_features(frames: Floats, steps: RowSteps, slot: int, out: NDArray[Any]) -> None:
    """From one example's [frames, mels], which it overwrites, to its row of `out`."""
    spare = np.empty(frames.size if steps.warps[slot, 0] != steps.warps[slot, 1] else 0, np.float32)
    _finish(frames, spare, steps, slot, out[slot].reshape(-1))
    fence()


@kernel(release_gil=True)
def _gather(
    speech: Excerpts, lengths: NDArray[np.int32], noise: Excerpts, ratios: Doubles, steps: RowSteps, out: NDArray[Any]
) -> tuple[int, int]:
    """Returns ALL_READ or a shard that failed, for the speech and for the noise."""
    width = out.shape[2]
    values = np.empty(out[0].size + VECTOR_SIZE, np.float32)
    spare = np.empty_like(values)
    halves = np.empty(out[0].size, np.uint16)
    leases = no_leases(speech.files)
    noise_leases = no_leases(noise.files)
    failed = ALL_READ
    noise_failed = ALL_READ
    for slot in range(len(out)):
        target = out[slot].reshape(-1)
        count = lengths[slot] * width
        if not speech.places.size[slot]:
            zero(target if steps.pads else target[:count])
            continue
        if not _read(speech, leases, slot, width, halves, values[:count]):
            failed = speech.places.shard[slot]
            break
        if len(ratios) and noise.places.size[slot]:
            if not _read(noise, noise_leases, slot, width, halves, spare[:count]):
                noise_failed = noise.places.shard[slot]
                break
            mix_energies(values, spare, count, ratios[slot])
        _finish(values[:count].reshape(-1, width), spare, steps, slot, target)
    fence()
    release(leases)
    release(noise_leases)
    return failed, noise_failed


@kernel(inner=True)
def _read(source: Excerpts, leases: Leases, slot: int, width: int, halves: NDArray[np.uint16], out: Floats) -> bool:
    stored = source.places.size[slot] // halves.itemsize
    start = source.starts[slot] * width
    done = 0
    while done < len(out):
        part = halves[: min(stored - start, len(out) - done)]
        offset = start * halves.itemsize
        address = mapped_address(source.files, leases, source.places, slot, offset, part.nbytes)
        if address:
            part = array_at(address, len(part), part)
        elif not read_into(part, source.files, leases, source.places, slot, offset):
            return False
        _widen(part, out[done:])
        done += len(part)
        start = 0
    return True


@kernel(inner=True, counts_references=False)
def _widen(halves: NDArray[np.uint16], out: Floats) -> None:
    for position in range(len(halves)):
        out[position] = load(halves, position)


@kernel(inner=True)
def _finish(frames: Floats, spare: Floats, steps: RowSteps, slot: int, target: NDArray[Any]) -> None:
    if len(steps.mean):
        normalize(frames.reshape(-1), steps.mean, steps.scale, None, None)
    if steps.per_utterance:
        normalize_utterance(frames)
    if steps.warps[slot, 0] != steps.warps[slot, 1]:
        warped = spare[: frames.size].reshape(frames.shape)
        warp_time(frames, steps.warps[slot, 0], steps.warps[slot, 1], warped)
        frames = warped
    masks = steps.masks
    if steps.masks_hold_mean:
        masks = Masks(masks.bands, masks.spans, np.full(frames.shape[1], _mean(frames), np.float32))
    apply_masks(masks, slot, frames)
    if steps.pads:
        convert_row(frames.reshape(-1), target)
        zero(target[frames.size :])
    else:  # A later step reads it again, so it should stay in the cache.
        copy_row(frames.reshape(-1), target)


@kernel(inner=True)
def _mean(frames: Floats) -> float:
    sums = np.zeros(frames.shape[1], np.float32)
    for frame in range(len(frames)):
        for mel in range(len(sums)):
            sums[mel] += frames[frame, mel]
    total = 0.0
    for each in sums:
        total += float(each)
    return total / frames.size
