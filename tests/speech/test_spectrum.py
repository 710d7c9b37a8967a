"""FFT sizes, edges and logarithms against librosa, and Whisper's features against its own extractor."""

import json

import numpy as np
import pytest

import feedline
from feedline.speech import LogMel
from tests.support import build, builder_for, manifest_of, needs, noise, pipeline_for, write_audio


def librosa_mels(samples, fft_size, window, hop, pad_mode, **options):
    # Padded here, since librosa reflects only the last frames' own samples, which may be too few.
    padded = np.pad(samples.astype(float), fft_size // 2, pad_mode)
    options |= {"n_fft": fft_size, "win_length": window, "hop_length": hop, "n_mels": 8, "center": False}
    return needs("librosa").feature.melspectrogram(y=padded, sr=16000, **options).T


@pytest.mark.parametrize("edges", ["zeros", "reflect"])
@pytest.mark.parametrize("fft_size", [48, 50, 98, 250, 400, 441, 480, 551, 1024, 1103, 1200, 2 * 3 * 5 * 7 * 11])
def test_any_fft_size_equals_librosas(fft_size, edges):
    samples = (noise(5000) / 32768).astype(np.float32)
    for window in (fft_size, fft_size - 7):
        ours = LogMel(mels=8, fft_size=fft_size, window_samples=window, hop_samples=125, edges=edges)(samples)
        expected = librosa_mels(samples, fft_size, window, 125, pad_mode="constant" if edges == "zeros" else edges)
        np.testing.assert_allclose(ours, np.log(expected), atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 90, 5000])
def test_magnitudes_in_log10_with_a_floor_equal_librosas(length):
    samples = (noise(length) / 32768 * (np.arange(length) < 3000)).astype(np.float32)
    settings = {"spectrum": "magnitude", "log": "log10", "floor": 1e-5, "edges": "reflect"}
    ours = LogMel(mels=8, window_samples=1024, hop_samples=256, **settings)(samples)
    expected = librosa_mels(samples, 1024, 1024, 256, power=1, pad_mode="reflect")
    np.testing.assert_allclose(ours, np.log10(np.maximum(expected, 1e-5)), atol=1e-4)


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("length", [1, 119, 121, 16_000, 479_700, 479_980, 480_000])
def test_whispers_input_equals_its_extractors(length, mels):
    extractor = needs("transformers").WhisperFeatureExtractor(feature_size=mels)
    samples = (noise(length) / 32768 * np.geomspace(1e-5, 1, length)).astype(np.float32)
    log_mel = LogMel(whisper=True, mels=mels, model_input="input_features")
    expected = extractor(samples, sampling_rate=16000).input_features[0]
    np.testing.assert_allclose(LogMel(**json.loads(json.dumps(log_mel.to_dict())))(samples), expected, atol=1e-4)


def test_whisper_takes_silence_and_refuses_to_cut():
    log_mel = LogMel(whisper=True, model_input="input_features")
    np.testing.assert_allclose(log_mel(np.zeros(999, np.float32)), -1.5, atol=1e-6)
    with pytest.raises(feedline.ConfigError, match=r"has 31\.0 s, and Whisper takes 30"):
        log_mel(np.zeros(31 * 16000, np.float32))


@pytest.mark.parametrize("store", ["logmel", "pcm"])
def test_batches_have_these_features_and_an_earlier_release_must_refuse_them(tmp_path, store):
    samples = noise(5000)
    settings = {"mels": 8, "fft_size": 400, "hop_samples": 100, "edges": "reflect", "log": "log10", "store": store}
    build(path := write_audio(tmp_path / "a.wav", samples), tmp_path / "out", speech=settings)
    expected = np.log10(librosa_mels(samples / 32768, 400, 400, 100, pad_mode="reflect"))
    (batch,) = pipeline_for(tmp_path / "out")
    np.testing.assert_allclose(batch["features"][0], expected, atol=2e-3)
    np.testing.assert_allclose(builder_for(tmp_path / "out").feature_extractor()(path), expected, atol=1e-4)
    assert manifest_of(tmp_path / "out")["format_version"] == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fft_size": 256}, "raise `fft_size`"),
        ({"hop_ms": 5, "hop_samples": 80}, "not both"),
        ({"kaldi": True, "edges": "reflect"}, "`kaldi` has features of its own"),
        ({"whisper": True, "mfcc": 13}, "`whisper` has features of its own"),
        ({"model_input": "input_features"}, "add whisper=True"),
    ],
)
def test_settings_that_do_not_fit_are_explained(settings, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        LogMel(**settings)
