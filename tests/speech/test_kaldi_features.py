import numpy as np
import pytest
import scipy.fft
import soundfile

import feedline
from feedline.speech import LogMel
from tests.support import build, builder_for, needs, noise, rejections, write_audio

# In natural-log units. Both sides work in float32, so bands far below a frame's peak differ most.
TOLERANCE, MEAN_TOLERANCE = 0.05, 1e-4


def reference(samples, rate=16000, mels=80, mfcc=None, min_hz=20, max_hz=0, **kaldi):
    native = needs("kaldi_native_fbank")
    options = native.MfccOptions() if mfcc else native.FbankOptions()
    frames, bands = options.frame_opts, options.mel_opts
    frames.samp_freq, frames.dither, frames.snip_edges = rate, 0, kaldi.get("snip_edges", True)
    frames.window_type, frames.preemph_coeff = kaldi.get("window", "povey"), kaldi.get("preemphasis", 0.97)
    bands.num_bins, bands.low_freq, bands.high_freq = mels, min_hz, max_hz
    if mfcc:
        options.num_ceps, options.use_energy, options.cepstral_lifter = (
            mfcc,
            kaldi.get("energy", True),
            kaldi.get("lifter", 22),
        )
    computer = (native.OnlineMfcc if mfcc else native.OnlineFbank)(options)
    computer.accept_waveform(rate, (samples * (kaldi.get("scale", 32768) / 32768)).tolist())
    computer.input_finished()
    return np.array([computer.get_frame(frame) for frame in range(computer.num_frames_ready)])


@pytest.mark.parametrize(
    ("rate", "settings", "kaldi"),
    [
        (16000, {}, {}),
        (16000, {"max_hz": 7600}, {"snip_edges": False, "scale": 1}),
        (22050, {"mels": 40}, {"window": "hamming", "preemphasis": 0}),
        (8000, {"mels": 23, "min_hz": 0}, {"window": "hanning", "snip_edges": False}),
        (16000, {"mels": 23, "mfcc": 13}, {}),
        (16000, {"mels": 40, "mfcc": 40}, {"energy": False, "lifter": 0}),
    ],
)
@pytest.mark.parametrize("length", [90, 560, 33_333])
def test_features_agree_with_kaldi_native_fbank(rate, settings, kaldi, length):
    samples = np.concatenate([noise(length) + 300, np.zeros(0 if length < 999 else 999, np.int16)])
    expected = reference(samples, rate, **settings, **kaldi)
    ours = LogMel(sample_rate=rate, kaldi=kaldi or True, **settings)(samples)
    if len(expected):
        np.testing.assert_allclose(ours, expected, atol=0.01, rtol=0)
    else:
        assert len(ours) == 1


def test_they_agree_on_librispeech(real_data):
    for path in sorted((real_data / "librispeech").rglob("*.flac"))[::12]:
        samples = soundfile.read(path, dtype="int16")[0]
        for settings in ({}, {"mels": 23, "mfcc": 13}):
            differences = np.abs(LogMel(kaldi=True, **settings)(path) - reference(samples, **settings))
            assert differences.max() < TOLERANCE
            assert differences.mean() < MEAN_TOLERANCE


def test_other_mfccs_are_the_orthonormal_dct_of_the_log_mels():
    samples = noise(5000)
    expected = needs("librosa").feature.mfcc(S=LogMel(mels=40)(samples).T.astype(float), n_mfcc=20).T
    np.testing.assert_allclose(LogMel(mels=40, mfcc=20)(samples), expected, atol=1e-4)
    np.testing.assert_allclose(
        scipy.fft.idct(LogMel(mels=40, mfcc=40)(samples), norm="ortho"), LogMel(mels=40)(samples), atol=1e-4
    )


@pytest.mark.parametrize("store", ["logmel", "pcm"])
def test_batches_hold_them_and_a_sound_too_short_for_a_frame_is_rejected(tmp_path, store):
    write_audio(tmp_path / "in/a.wav", noise(5000))
    write_audio(tmp_path / "in/short.wav", noise(399))
    with pytest.warns(feedline.FeedlineWarning, match="1 rejected"):
        build(
            tmp_path / "in",
            tmp_path / "out",
            speech={"kaldi": True, "mels": 23, "mfcc": 13, "store": store},
            max_rejected="50%",
        )
    assert "too few for one of Kaldi's frames" in rejections(tmp_path / "out")["short.wav"]
    batch = next(iter(builder_for(tmp_path / "out").pipeline()))
    assert batch["feature_lengths"][0] == 29
    np.testing.assert_allclose(batch["features"][0], reference(noise(5000), mels=23, mfcc=13), atol=0.01, rtol=2**-11)
