"""Each speech kernel beside plain NumPy."""

import numpy as np
import pytest

import feedline
from feedline.plan.plan import BatchIndices
from feedline.speech import kernels
from feedline.speech.audio import decoders, recording
from feedline.speech.audio.samples import decode_stored_flac
from feedline.speech.augment.settings import SpecAugment
from feedline.speech.augment.spec_augment import MaskSampler, apply_masks, kept
from feedline.speech.config import FeatureSettings
from feedline.speech.features.mel import MelTransform, hann_window, mel_filters
from feedline.store.reader import Store
from tests.support import build, noise, write_audio


def plain_log_mels(samples, settings):
    padded = np.pad(samples.astype(float), ((settings.window + 1) // 2, settings.window))
    starts = np.arange(1 + len(samples) // settings.hop) * settings.hop
    frames = padded[starts[:, None] + np.arange(settings.window)] * hann_window(settings)
    power = np.abs(np.fft.rfft(frames, settings.fft_length)) ** 2
    return np.log(np.maximum(power @ mel_filters(settings).T, 1e-10))


@pytest.mark.parametrize("window", [4, 7, 16, 20, 64, 100, 256, 400, 1000, 2048, 4000])
@pytest.mark.parametrize("level", [1e-7, 1, 1e12])
def test_log_mels_for_every_size_of_transform_and_loudness(window, level):
    settings = FeatureSettings(sample_rate=4000, window_ms=window / 4, hop_ms=3, mels=max(window // 11, 1))
    samples = (level * np.random.default_rng(window).normal(size=2 * window + 130)).astype(np.float32)
    np.testing.assert_allclose(MelTransform(settings)(samples), plain_log_mels(samples, settings), atol=3e-4, rtol=0)


def test_a_loud_frame_leaks_into_no_other():
    samples = np.zeros(3200, np.float32)
    samples[1600] = 1e30
    features = MelTransform(FeatureSettings())(samples)
    assert not np.isfinite(features[9:12]).any()
    np.testing.assert_allclose(np.delete(features, [9, 10, 11], axis=0), np.log(1e-10), rtol=1e-6)


@pytest.mark.parametrize("mels", [13, 80])
@pytest.mark.parametrize("mapped", [True, False])
def test_the_gather_normalises_and_masks(tmp_path, monkeypatch, mels, mapped):
    for name, length in (("a", 500), ("b", 480_000), ("c", 41_000)):
        write_audio(tmp_path / f"in/{name}.wav", noise(length))
    dataset = build(tmp_path / "in", tmp_path / "out", speech={"mels": mels})
    if not mapped:
        monkeypatch.setattr("feedline.store.files._worth_mapping", lambda *_: False)
    store, rows = Store(tmp_path / "out"), np.array([1, 0, 2, -1])
    mean, scale, fill = np.random.default_rng(0).uniform(1, 2, (3, mels)).astype(np.float32)
    expected, lengths = np.zeros((4, 3003, mels), np.float32), np.ones(4, np.int32)
    for slot, row in enumerate(rows[:3].tolist()):
        lengths[slot] = len(dataset[row]["features"])
        expected[slot, : lengths[slot]] = (dataset[row]["features"] - mean) * scale
    masks = MaskSampler([SpecAugment(frequency_width=5), SpecAugment(frequency_width=3)], 0, fill)(
        BatchIndices(0, 0, rows, 3), lengths
    )
    in_place = expected.copy()
    for slot, length in enumerate(lengths):
        apply_masks(masks, slot, in_place[slot, :length])
    hidden = ~(kept(masks.spans, 3003)[:, :, None] & kept(masks.bands, mels)[:, None])
    hidden &= (np.arange(3003) < lengths[:, None])[:, :, None]
    assert 0 < hidden[0].mean() < 1
    expected = np.where(hidden, fill, expected)

    out, like = np.full_like(expected, np.nan), np.empty(0, np.uint16)
    kernels.gather_converted(store.files, store.ranges("features"), rows, like, mean, scale, masks, out.reshape(4, -1))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(in_place, expected)


def test_what_the_quick_flac_decoder_gets_wrong_is_decoded_again(tmp_path, monkeypatch):
    path, decode = write_audio(tmp_path / "a.flac", samples := noise(9000)), decoders.with_dr_flac
    assert recording.read_recording(path).plain_flac == path.read_bytes()
    monkeypatch.setattr(decoders, "with_dr_flac", lambda data: (decode(data)[0] ^ 1, 16000))
    again = recording.read_recording(path)
    assert again.plain_flac is None
    np.testing.assert_array_equal(again.frames[:, 0], samples)


def test_no_flipped_bit_in_stored_flac_changes_the_audio_unnoticed(tmp_path):
    data = np.fromfile(write_audio(tmp_path / "a.flac", samples := noise(9000)), np.uint8)
    refused = 0
    for place in (*range(200), *np.random.default_rng(0).integers(len(data), size=200)):
        damaged = data.copy()
        damaged[place] ^= 1 << place % 8
        try:
            np.testing.assert_array_equal(decode_stored_flac(damaged, 9000, "shard"), samples)
        except feedline.DataError:
            refused += 1
    assert refused > 200
