import json

import librosa
import numpy as np
import pytest
import soundfile

import feedline
from feedline.speech import LogMel, Vocabulary
from tests.support import build, noise, write_audio


def by_librosa(samples, rate=16000, n_fft=512, window=400, hop=160, mels=80, **band):
    power = librosa.feature.melspectrogram(
        y=np.asarray(samples, np.float64), sr=rate, n_fft=n_fft, win_length=window, hop_length=hop, n_mels=mels, **band
    )
    return np.log(np.maximum(power, 1e-10)).T


@pytest.mark.filterwarnings("ignore:n_fft=")
@pytest.mark.parametrize("length", [1, 159, 160, 161, 20480, 50001])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"sample_rate": 8000, "mels": 40}, {"rate": 8000, "n_fft": 256, "window": 200, "hop": 80, "mels": 40}),
        ({"sample_rate": 22050}, {"rate": 22050, "n_fft": 1024, "window": 551, "hop": 220}),
        (
            {"window_ms": 32, "hop_ms": 40, "min_hz": 1200, "max_hz": 7600},
            {"window": 512, "hop": 640, "fmin": 1200, "fmax": 7600},
        ),
    ],
)
def test_log_mels_agree_with_librosa(ours, theirs, length):
    samples = noise(length) / 32768
    np.testing.assert_allclose(LogMel(**ours)(samples), by_librosa(samples, **theirs), atol=1e-3, rtol=0)


def test_real_speech_agrees_with_librosa_from_the_file_and_from_shards(real_data, tmp_path):
    dataset, log_mel = build(real_data / "librispeech", tmp_path), LogMel()
    for path in (real_data / "librispeech").rglob("*.flac"):
        features = log_mel(path)
        np.testing.assert_allclose(features, by_librosa(soundfile.read(path)[0]), atol=5e-3, rtol=0)
        assert np.array_equal(dataset[path.stem]["features"], features.astype(np.float16))


def test_silence_is_finite():
    np.testing.assert_allclose(LogMel()(np.zeros(800)), np.log(1e-10), rtol=1e-6)


def test_files_and_arrays_are_downmixed_and_resampled_alike(tmp_path):
    stereo = noise(22050, channels=(2,))
    from_file = LogMel()(write_audio(tmp_path / "a.wav", stereo, 44100))
    assert np.array_equal(from_file, LogMel()(stereo, 44100))
    mono = librosa.resample(stereo.mean(axis=1) / 32768, orig_sr=44100, target_sr=16000)
    np.testing.assert_allclose(from_file, by_librosa(mono), atol=1e-3, rtol=0)


def test_a_saved_feature_function_is_the_same_function():
    original = LogMel(mels=3, hop_ms=20, mean=[1, 2, 3], std=[2, 4, 8])
    restored = LogMel(**json.loads(json.dumps(original.to_dict())))
    assert np.array_equal(
        restored(noise(999)), (LogMel(mels=3, hop_ms=20)(noise(999)) - [1, 2, 3]).astype(np.float32) / [2, 4, 8]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LogMel(mel=40), "Did you mean `mels`"),
        (lambda: LogMel(mels=250), "some would always be empty"),
        (lambda: LogMel(mean=np.zeros(80)), "both mean and"),
        (lambda: LogMel()(np.zeros((2, 16000))), r"\[time, channels\]"),
        (lambda: LogMel()(np.zeros(9, np.int32)), "floats in ±1"),
        (lambda: Vocabulary("AB").decode([5]), "outside this vocabulary"),
    ],
)
def test_wrong_calls_say_what_to_do(call, message):
    with pytest.raises(feedline.ConfigError, match=message):
        call()


def test_pad_and_blank_are_never_real_tokens_and_unknown_characters_never_end_the_text():
    vocabulary = Vocabulary("A é")
    assert (vocabulary.pad_id, vocabulary.blank_id, vocabulary.unknown_id, len(vocabulary)) == (0, 1, 2, 6)
    assert vocabulary.encode("A?e\u0301 A").tolist() == [3, 2, 5, 4, 3]
    assert vocabulary.decode([3, 1, 2, 5, 0, 0]) == "A\ufffdé"
    assert Vocabulary(**Vocabulary("A é", "drop").to_dict()).encode("A?é").tolist() == [3, 5]
