"""Leaves casts, normalisation, masks and perhaps log-mels to a device, so that sound crosses the bus as 16 bits."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Deferred, EnterStage, Finish, Work
from feedline.compiled.floats import PCM_SCALE, for_kernel
from feedline.plan.plan import Draw
from feedline.speech.augment.spec_augment import kept
from feedline.speech.features.mel import POWER_FLOOR, hann_window
from feedline.store.gather import gather_as_stored

if TYPE_CHECKING:
    from feedline.speech.collator import SpeechFeed

_FLOAT32 = np.dtype(np.float32)


def defer_speech(feed: "SpeechFeed", work: Work) -> Deferred | None:
    needs_spectra = feed.speech.stored_as != "logmel" and not feed.waveform
    if feed.as_stored or feed.host_only or (needs_spectra and work < Work.SPECTRA):
        return None
    compact = _CompactSpeech(feed, needs_spectra)
    return Deferred(compact.specs, compact.assemble, Finish(feed.key, compact.inputs, compact.compute))


class _CompactSpeech:
    def __init__(self, feed: "SpeechFeed", needs_spectra: bool) -> None:
        self._feed = feed
        self._needs_spectra = needs_spectra
        self._store = feed.speech.store
        self._is_pcm = feed.speech.stored_as != "logmel"
        sounds = [spec[feed.key] for spec in feed.specs]
        if self._is_pcm:
            widths = feed.plan.widest(self._store.index.numbers("samples"))
            shapes = [(sound.shape[0], width) for sound, width in zip(sounds, widths, strict=True)]
            self.specs = [{feed.key: ArraySpec(shape, np.dtype(np.int16))} for shape in shapes]
        else:
            self.specs = [{feed.key: sound._replace(dtype=np.dtype(np.float16))} for sound in sounds]
        self.inputs: tuple[str, ...] = (feed.key,)
        if needs_spectra or len(feed.mean) or feed.augments:
            self.inputs += ("real_frames", "kept_frames", "kept_bands") if feed.augments else ("real_frames",)

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        feed = self._feed
        store = self._store
        enter("read")
        sound = allocate(self.specs[draw.bucket][feed.key])
        batch = {feed.key: sound, **feed.small_arrays(draw)}
        if feed.speech.stored_as == "flac":
            self._decode(draw.rows, sound, enter)
        else:
            flat = for_kernel(sound).reshape(len(sound), -1)
            store.check_read(gather_as_stored(store.files, feed.places, draw.rows, flat))
        if "real_frames" not in self.inputs:
            return batch

        (rows, frames, mels) = feed.specs[draw.bucket][feed.key].shape
        lengths = batch[feed.length_key]
        real = (np.arange(frames) < (lengths * (draw.rows >= 0))[:, None]).astype(_FLOAT32).reshape(rows, frames, 1)
        batch["real_frames"] = real
        if feed.augments:
            enter("augment")
            masks = feed.draw_masks(draw, lengths)
            batch["kept_frames"] = real * kept(masks.spans, frames)[:, :, None]
            batch["kept_bands"] = kept(masks.bands, mels)[:, None].astype(_FLOAT32)
        return batch

    def compute(self, ops: Any, arrays: dict[str, Any]) -> Any:
        feed = self._feed
        values = ops.cast(arrays[feed.key], _FLOAT32)
        if self._is_pcm:
            values = values * (1 / PCM_SCALE)
        if self._needs_spectra:
            settings = feed.speech.feature_settings
            values = ops.log_mel(values, settings, hann_window(settings), POWER_FLOOR)
        if len(feed.mean):
            values = (values - ops.constant(feed.mean)) * ops.constant(feed.scale)
        if feed.augments:
            unmasked = arrays["kept_frames"] * arrays["kept_bands"]
            values = values * unmasked + ops.constant(feed.mask_fill) * (arrays["real_frames"] - unmasked)
        elif "real_frames" in arrays:
            values = values * arrays["real_frames"]
        return ops.cast(values, feed.specs[0][feed.key].dtype)

    def _decode(self, rows: NDArray[np.int64], out: NDArray[np.int16], enter: EnterStage) -> None:
        speech = self._feed.speech
        out.fill(0)
        for row, target in zip(rows[rows >= 0].tolist(), out, strict=False):
            enter("read")
            stored = self._store.read(speech.array, row)
            enter("decode")
            pcm = speech.pcm(stored, row)
            target[: len(pcm)] = pcm
