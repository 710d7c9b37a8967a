"""Crops, targets, masks, normalised waveforms, and audio beside features."""

import numpy as np
import pytest
from scipy import stats

import feedline
from feedline.speech import LogMel
from feedline.store.reader import Store
from tests.support import (
    build,
    epoch_of,
    flip_byte,
    manifest_of,
    needs,
    noise,
    pipeline_for,
    rejections,
    shards_of,
    write_audio,
)

LENGTHS = (3000, 8000, 8001, 400_000)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each length in both splits, with a target that is the audio negated."""
    root = tmp_path_factory.mktemp("pairs")
    for split in ("train", "validation"):
        for number, length in enumerate(LENGTHS):
            write_audio(root / f"noisy/{split}/{number}.flac", noise(length, number))
            write_audio(root / f"clean/{split}/{number}.flac", -noise(length, number))
    source = {"path": root, "audio": "noisy/{split}/{name}.flac", "target": "clean/{split}/{name}.flac"}
    for store in ("logmel", "pcm", "flac"):
        build(source, root / "shards" / store, workers=0, speech={"store": store})
    return root / "shards"


def start_of(clip, whole):
    starts = np.flatnonzero((whole == clip[0]).reshape(len(whole), -1).all(axis=1))
    (start,) = (start for start in starts if np.array_equal(whole[start : start + len(clip)], clip))
    return start


@pytest.mark.parametrize("short", ["pad", "repeat"])
@pytest.mark.parametrize("store", ["logmel", "pcm", "flac"])
def test_a_crop_is_central_in_evaluation_and_anywhere_in_training(pairs, store, short):
    key, lengths, size = ("features", "feature_lengths", 51) if store == "logmel" else ("audio", "audio_lengths", 8000)
    settings = {"crop": {"seconds": 0.5, "short": short}, "output": key, "batch": {"size": 5}}
    dataset = feedline.Dataset.open(pairs / store)
    (batch,) = pipeline_for(pairs / store, "validation", **settings)
    assert not batch[key][4].any()
    for slot, row in enumerate(batch["index"][:4]):
        for name in (key, f"target_{key}"):
            whole = dataset[row][name]
            expected = whole[max(len(whole) - size, 0) // 2 :][:size]
            expected = np.concatenate([expected] * 3)[:size] if short == "repeat" else expected
            assert (batch[name].shape[1], batch[lengths][slot]) == (size, len(expected))
            np.testing.assert_array_equal(batch[name][slot, : len(expected)], expected)
            assert not batch[name][slot, len(expected) :].any()
    pipeline, whole = pipeline_for(pairs / store, **settings), dataset[3][key]
    starts = [start_of(each[key][each["index"] == 3][0], whole) for _ in range(40) for each in pipeline]
    assert stats.kstest(starts, stats.uniform(0, len(whole) - size).cdf).pvalue > 0.001


@pytest.mark.parametrize("store", ["pcm", "flac"])
def test_a_crop_reads_little_more_than_itself(pairs, store, monkeypatch):
    collator = pipeline_for(pairs / store, "validation", crop=0.5, where={"name": 3})._loader.collator
    sizes, read = [], collator.store.read_bytes  # Of this store alone: other tests' pipelines may still be reading.
    monkeypatch.setattr(collator.store, "read_bytes", lambda into, *at: sizes.append(len(into)) or read(into, *at))
    collator.collate(collator.plan.indices(0), lambda spec: np.empty(*spec), lambda stage: None)  # With no prefetch.
    assert (
        0
        < sum(sizes)
        <= (32_000 if store == "pcm" else sum(path.stat().st_size for path in shards_of(pairs / store)) / 10)
    )


def test_damage_in_a_cropped_flac_is_named(tmp_path):
    build(write_audio(tmp_path / "a.flac", noise(400_000)), tmp_path / "out", workers=0, speech={"store": "flac"})
    index = Store(tmp_path / "out").index
    flip_byte(shards_of(tmp_path / "out")[0], index.value("flac_offset", 0) + index.value("flac_bytes", 0) // 2)
    with pytest.raises(feedline.DataError, match=r"train-\w+\.arrow.* is damaged"):
        list(pipeline_for(tmp_path / "out", crop=10, output="audio", seed=1))


def test_a_target_keeps_its_audios_speed_and_level_and_stays_clean(pairs):
    settings = {"output": "both", "crop": 0.3, "augment": [{"speed": {"factors": [0.87, 1.3]}}, "gain"]}
    noisy = settings | {"augment": [*settings["augment"], {"noise": {"probability": 1}}, "spec_augment"]}
    ((batch,), (changed,)) = (pipeline_for(pairs / "flac", **each) for each in (settings, noisy))
    np.testing.assert_array_equal(batch["target_audio"], -batch["audio"])
    assert sorted(batch["audio_lengths"])[1:] == [4800] * 3
    for key in ("audio", "features"):
        np.testing.assert_array_equal(changed[f"target_{key}"], batch[f"target_{key}"])
        assert (changed[key] != batch[key]).reshape(4, -1).any(axis=1).all()


@pytest.mark.parametrize("store", ["logmel", "pcm"])
def test_a_target_is_warped_with_its_features(pairs, store):
    plain = list(pipeline_for(pairs / store))
    warped = list(pipeline_for(pairs / store, augment=[{"time_warp": {"window": 9}}]))
    assert epoch_of(plain) != epoch_of(warped)
    for batch in warped:
        np.testing.assert_array_equal(batch["target_features"], batch["features"])  # A sign changes no spectrum.
    assert manifest_of(pairs / store)["format_version"] == 2


def test_a_target_of_nearly_the_same_length_is_fitted_and_another_rejected(tmp_path):
    def halved(example):
        return example | {"target_audio": example["target_audio"] / 2}

    clips = [
        {"id": str(more), "audio": noise(8000), "target_audio": noise(8000 + more) // 2 * 2, "sample_rate": 16000}
        for more in (-3, 3, 900)
    ]
    settings = {"speech": {"store": "pcm"}, "max_rejected": "50%", "transforms": [halved]}
    with pytest.warns(feedline.FeedlineWarning, match="rejected"):
        dataset = build(
            {"examples": clips, "columns": {"target": "target_audio"}}, tmp_path / "out", workers=0, **settings
        )
    for example, more in zip(dataset, (-3, 3), strict=True):
        np.testing.assert_array_equal(example["target_audio"][:7997] * 32768, noise(8000 + more)[:7997] // 2)
        assert len(example["target_audio"]) == 8000
    assert "has 0.500 s, and its target 0.556 s" in str(rejections(tmp_path / "out"))


def test_a_batch_can_have_audio_and_its_features(stored):
    for batch in pipeline_for(stored("flac"), output="both", augment=["speed", "noise"]):
        for slot in np.flatnonzero(batch["weight"]):
            features = LogMel()(batch["audio"][slot, : batch["audio_lengths"][slot]])
            np.testing.assert_array_equal(batch["features"][slot, : batch["feature_lengths"][slot]], features)


def test_a_normalised_waveform_equals_wav2vec2s(stored):
    extractor = needs("transformers").Wav2Vec2FeatureExtractor()
    dataset = feedline.Dataset.open(stored("pcm"))
    for batch in pipeline_for(stored("pcm"), output="audio", normalize="utterance"):
        for row, audio in zip(batch["index"], batch["audio"], strict=True):
            expected = extractor(dataset[row]["audio"], sampling_rate=16000).input_values[0] if row >= 0 else []
            np.testing.assert_allclose(audio, np.pad(expected, (0, len(audio) - len(expected))), atol=1e-5)


def shortened(example):
    return example | {"audio": example["audio"][:100]}


@pytest.mark.parametrize("settings", [{}, {"output": "both", "transforms": [shortened], "stack": 2}], ids=len)
def test_masks_are_true_within_the_final_lengths(stored, settings):
    needs("torch")
    for batch in pipeline_for(stored("pcm" if settings else "logmel"), masks=True, **settings).as_torch():
        for key in ["features", "tokens", "audio"][: 2 + bool(settings)]:
            mask, lengths = (batch[f"{key.removesuffix('s')}_{name}"].numpy() for name in ("mask", "lengths"))
            np.testing.assert_array_equal(mask, np.arange(batch[key].shape[1]) < lengths[:, None], strict=True)
        assert not settings or batch["audio_mask"].sum(1).max() == 100


def test_a_transform_must_shorten_a_target_with_its_audio(pairs):
    for transform, cause in [
        ({"function": shortened}, "share 'audio_lengths'; shorten both alike"),
        ({"function": shortened, "inputs": ["audio"]}, "changed 'audio_lengths', which 'target_audio' shares"),
        ({"function": lambda example: {"noisy": example["audio"]}, "inputs": ["audio"]}, "returned no array with"),
        (
            {
                "function": lambda batch: batch | {"audio_lengths": batch["audio_lengths"] // 2},
                "inputs": ["audio"],
                "per": "batch",
            },
            "changed 'audio_lengths'",
        ),
    ]:
        with pytest.raises(feedline.FeedlineError, match=cause):
            list(pipeline_for(pairs / "pcm", output="audio", transforms=[transform]))
    negated = {"function": lambda example: {"audio": -example["audio"]}, "inputs": ["audio"]}
    for batch in pipeline_for(pairs / "pcm", output="audio", transforms=[negated]):
        np.testing.assert_array_equal(batch["audio"], batch["target_audio"])


@pytest.mark.parametrize(("output", "lengths"), [("features", "feature_lengths"), ("audio", "audio_lengths")])
@pytest.mark.parametrize("augment", [[], ["gain"]])
def test_a_batchs_keys_keep_their_order(stored, output, lengths, augment):
    batch = next(iter(pipeline_for(stored("pcm"), output=output, augment=augment)))
    assert list(batch) == [output, lengths, "tokens", "token_lengths", "index", "weight", "global_weight"]


def test_cropped_pairs_resume_on_another_world_size_and_have_no_tokens(pairs, stored):
    settings = {"output": "both", "crop": {"seconds": 0.3, "short": "repeat"}, "augment": ["icefall"], "masks": True}
    whole = pipeline_for(pairs / "flac", **settings)
    expected = [batch for _ in range(3) for batch in whole][2]
    for rank in range(2):
        pipeline = pipeline_for(pairs / "flac", rank=rank, world_size=2, **settings)
        pipeline.load_state_dict(whole.state_dict(step=2))
        (batch,) = pipeline
        for key in batch.keys() - {"global_weight"}:
            np.testing.assert_array_equal(batch[key], expected[key][rank::2])
    assert "tokens" not in next(iter(pipeline_for(stored(), crop=1)))
