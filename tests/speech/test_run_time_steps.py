import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import feedline
from feedline.speech import LogMel
from tests.support import build, builder_for, epoch_of, noise, pipeline_for, write_audio

SLOPE = np.arange(-2, 3) / 10


def rows_of(pipeline, key="features", lengths="feature_lengths"):
    """{row: values without padding}; the padding must be zero."""
    rows = {}
    for batch in pipeline:
        for row, values, length in zip(batch["index"], batch[key], batch[lengths], strict=True):
            assert length >= 1
            assert not values[length if row >= 0 else 0 :].any()
            rows[int(row)] = values[:length].copy()
    rows.pop(-1, None)
    return rows


def audio_of(dataset, augment, **more):
    return rows_of(pipeline_for(dataset, output="audio", augment=augment, **more), "audio", "audio_lengths")


def with_context(features, deltas, frames, stride):
    filters = [SLOPE, np.convolve(SLOPE, SLOPE)][:deltas]
    wide = np.hstack(
        [features, *(scipy.ndimage.correlate1d(features, taps, axis=0, mode="nearest") for taps in filters)]
    )
    padded = np.pad(wide, [(0, frames), (0, 0)], "edge")
    return np.array([padded[start : start + frames].ravel() for start in range(0, len(wide), stride)])


@pytest.mark.parametrize(
    ("store", "normalize", "deltas", "frames", "stride", "dtype"),
    [
        ("logmel", "utterance", 0, 1, 1, "float32"),
        ("logmel", "corpus", 2, 3, 2, "float16"),
        ("pcm", "utterance", 1, 2, 2, "float32"),
    ],
)
def test_normalisation_deltas_and_stacking_match_scipy_and_the_extractor(
    stored, truth, store, normalize, deltas, frames, stride, dtype
):
    builder = builder_for(
        stored(store), normalize=normalize, deltas=deltas, stack={"frames": frames, "stride": stride}, dtype=dtype
    )
    plain = rows_of(pipeline_for(stored(store), normalize=normalize == "corpus"))
    dataset, extract = feedline.Dataset.open(stored(store)), LogMel(**builder.feature_extractor().to_dict())
    for row, ours in rows_of(builder.pipeline()).items():
        features = plain.pop(row).astype(float)
        if normalize == "utterance":
            features = (features - features.mean(axis=0)) / features.std(axis=0)
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours, with_context(features, deltas, frames, stride), atol=1e-4, rtol=1e-3)
        np.testing.assert_allclose(ours, extract(truth[dataset[row]["id"]][0]), atol=0.03)
    assert not plain


def test_masks_are_zero_after_an_utterances_own_normalisation(stored):
    masked, plain = (
        rows_of(pipeline_for(stored(), normalize="utterance", augment=steps)) for steps in (["spec_augment"], [])
    )
    changed = np.concatenate([masked[row][masked[row] != plain[row]] for row in plain])
    assert len(changed) > 1000
    assert not changed.any()


def test_speed_changes_length_and_pitch_as_resampling_does(tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(9900) / 16000)
    for number in range(30):
        write_audio(tmp_path / f"in/{number}.wav", tone)
    build(tmp_path / "in", tmp_path / "out", speech={"store": "pcm"})
    expected = {len(each): each for each in (scipy.signal.resample_poly(tone, 10, down) for down in (9, 10, 11))}
    rows = audio_of(tmp_path / "out", ["speed"])
    assert {len(each) for each in rows.values()} == {11000, 9900, 9000}
    for samples in rows.values():
        np.testing.assert_allclose(samples[300:-300], expected[len(samples)][300:-300], atol=2e-3)
    features = rows_of(pipeline_for(tmp_path / "out", augment=["speed"]))
    assert all(np.array_equal(features[row], LogMel()(samples)) for row, samples in rows.items())


def test_gain_and_white_noise_have_the_asked_levels(stored):
    plain = audio_of(stored("flac"), [])
    decibels = [
        20 * np.log10(np.std(each) / np.std(plain[row]))
        for row, each in audio_of(stored("flac"), [{"gain": {"db": 10}}]).items()
    ]
    assert -10 <= min(decibels) < -5
    assert 5 < max(decibels) <= 10
    noisy = audio_of(stored("flac"), [{"noise": {"snr_db": [5, 15], "probability": 0.5}}])
    ratios = [
        10 * np.log10(np.sum(plain[row] ** 2) / np.sum((each - plain[row]) ** 2))
        for row, each in noisy.items()
        if (each != plain[row]).any()
    ]
    assert 6 < len(ratios) < 22
    assert 4.99 < min(ratios) < 8
    assert 12 < max(ratios) < 15.01


@pytest.mark.parametrize("length", [1000, 60_000])
def test_noise_from_a_dataset_is_a_scaled_piece_of_it_and_repeats_if_short(stored, tmp_path, length):
    write_audio(tmp_path / "in/hum.wav", hum := noise(length, 77))
    build(tmp_path / "in", tmp_path / "noise", speech={"store": "pcm"})
    plain, looped, starts = audio_of(stored("pcm"), []), np.tile(hum / 32768, 1 if length > 1000 else 26), set()
    for row, samples in audio_of(
        stored("pcm"), [{"noise": {"dataset": tmp_path / "noise", "snr_db": 0, "probability": 1}}]
    ).items():
        added = samples - plain[row]
        starts.add(start := scipy.signal.correlate(looped, added, "valid").argmax())
        piece = looped[start : start + len(added)]
        np.testing.assert_allclose(added, piece * np.linalg.norm(plain[row]) / np.linalg.norm(piece), atol=1e-5)
    assert len(starts) > 20


def test_perturbation_is_fixed_by_seed_and_epoch_whatever_the_ranks_and_spares_other_splits(stored):
    steps = ["speed", "gain", "noise"]
    whole = audio_of(stored("pcm"), steps)
    shared = audio_of(stored("pcm"), steps, rank=0, world_size=2) | audio_of(stored("pcm"), steps, rank=1, world_size=2)
    assert all(np.array_equal(whole[row], shared[row]) for row in whole)
    pipeline = pipeline_for(stored("pcm"), output="audio", augment=steps)
    first, second = (rows_of(pipeline, "audio", "audio_lengths") for _ in range(2))
    assert not any(np.array_equal(first[row], second[row]) for row in first)
    assert epoch_of(pipeline_for(stored("pcm"), "validation", augment=steps)) == epoch_of(
        pipeline_for(stored("pcm"), "validation")
    )
    with pytest.raises(feedline.ConfigError, match=r"speed was \[0.9\] and is now None"):
        pipeline_for(stored("pcm")).load_state_dict(pipeline.state_dict())


@pytest.mark.parametrize(
    ("settings", "kept"), [({"augment": ["speed"]}, 19), ({"stack": 2}, 11), ({"stack": 2, "ctc_stride": 2}, 6)]
)
def test_ctc_is_checked_at_the_fastest_speed_and_after_stacking(tmp_path, settings, kept):
    for tokens in range(1, 22):
        write_audio(tmp_path / f"in/{tokens}.wav", noise(3200))  # 21 frames, and 19 at 1.1 times the speed.
        (tmp_path / f"in/{tokens}.txt").write_text(("ab" * 11)[:tokens])
    build(tmp_path / "in", tmp_path / "out", speech={"store": "pcm"})
    with pytest.warns(feedline.FeedlineWarning, match=f"{21 - kept} of 21 training examples are too short for CTC"):
        batches = list(pipeline_for(tmp_path / "out", **settings))
    assert max(batch["token_lengths"].max() for batch in batches) == kept


def test_length_filters_thin_out_the_train_split_only(stored, truth):
    limits, dataset = {"min_seconds": 0.5, "max_seconds": 1.2, "max_tokens": 9}, feedline.Dataset.open(stored())
    wanted = {
        name
        for name, (samples, text) in truth.items()
        if 8000 <= len(samples) <= 19200 and len(text) <= 9 and name < "5"
    }
    assert 3 < len(wanted) < 20
    assert {dataset[row]["id"] for row in rows_of(pipeline_for(stored(), **limits))} == wanted
    assert len(rows_of(pipeline_for(stored(), "validation", **limits))) == 7


@pytest.mark.parametrize(
    ("store", "settings", "message"),
    [
        ("logmel", {"augment": ["speed"]}, "`speed` acts on the waveform. Preprocess with `store: pcm`"),
        ("logmel", {"max_seconds": 0.01}, "leaves no training example; they range from 0.4"),
        ("logmel", {"normalize": "minmax"}, "`normalize: minmax` is for series"),
        ("pcm", {"augment": [{"noise": {"dataset": "absent"}}]}, "Make one with: feedline preprocess"),
        ("pcm", {"output": "audio", "deltas": 1}, "remove deltas"),
    ],
)
def test_what_cannot_be_done_is_refused(stored, store, settings, message):
    with pytest.raises(feedline.ConfigError, match=message):
        pipeline_for(stored(store), **settings)
