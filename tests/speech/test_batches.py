import numpy as np
import pytest

import feedline
from feedline.speech import LogMel
from tests.support import build, builder_for, epoch_of, noise, pipeline_for, write_audio


def real_rows(pipeline, key="features"):
    """{dataset row: its values without padding}"""
    return {
        row: values[:length]
        for batch in pipeline
        for row, values, length in zip(batch["index"], batch[key], batch[f"{key.rstrip('s')}_lengths"], strict=True)
        if row >= 0
    }


@pytest.mark.parametrize("normalize", ["none", "corpus"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("store", ["logmel", "pcm", "flac"])
def test_batches_equal_ones_put_together_in_numpy(stored, truth, store, dtype, normalize):
    ids, builder = sorted(truth), builder_for(stored(store), dtype=dtype, normalize=normalize)
    features = [LogMel()(truth[name][0]) for name in ids]
    train_frames = np.concatenate(features[:28]).astype(np.float64)
    mean, std = (train_frames.mean(axis=0), train_frames.std(axis=0)) if normalize == "corpus" else (0, 1)
    characters = sorted(set("".join(truth[name][1] for name in ids[:28])))
    pipeline, fillers = builder.pipeline(world_size=3, rank=2), 0
    for batch in [*pipeline, *pipeline]:  # The second epoch reuses buffers.
        expected, tokens = np.zeros(batch["features"].shape), np.zeros_like(batch["tokens"])
        lengths = []
        for slot, row in enumerate(batch["index"]):
            if row < 0:
                fillers += 1
                lengths.append((1, 0))
                continue
            values, text = features[row].astype(np.float16 if store == "logmel" else np.float32), truth[ids[row]][1]
            expected[slot, : len(values)] = (values - mean) / std
            tokens[slot, : len(text)] = [3 + characters.index(character) for character in text]
            lengths.append((len(values), len(text)))
        assert batch["features"].dtype == dtype
        tolerance = 1e-3 if dtype == "float16" else 1e-5
        if normalize == "none":
            assert np.array_equal(batch["features"], expected.astype(dtype))
        np.testing.assert_allclose(batch["features"], expected, rtol=tolerance, atol=tolerance)
        assert np.array_equal(batch["tokens"], tokens)
        assert list(zip(batch["feature_lengths"], batch["token_lengths"], strict=True)) == lengths
        assert np.array_equal(batch["weight"], batch["index"] >= 0)
    assert fillers


@pytest.mark.parametrize("store", ["logmel", "pcm", "flac"])
def test_both_formats_give_the_same_bytes_in_one_shape_a_bucket(stored, store):
    arrow, tfrecord = (
        epoch_of(pipeline_for(stored(store, name), augment=["spec_augment"])) for name in ("arrow", "tfrecord")
    )
    assert arrow == tfrecord
    assert len({tuple(shape for _, shape, _ in batch.values()) for batch in arrow}) <= 3 < len(arrow)


def test_examples_longer_than_the_kernels_scratch_space(tmp_path):
    write_audio(tmp_path / "in/long.wav", noise(200_001))
    build(tmp_path / "in", tmp_path / "out", speech={"mels": 23})
    builder = builder_for(tmp_path / "out", normalize=True)
    (batch,) = builder.pipeline()
    assert "tokens" not in batch
    np.testing.assert_allclose(batch["features"][0], builder.feature_extractor()(tmp_path / "in/long.wav"), atol=0.02)
    with pytest.raises(feedline.ConfigError, match="no transcripts"):
        builder.vocabulary()


@pytest.mark.parametrize("store", ["pcm", "flac"])
def test_the_waveform_on_request(stored, truth, store):
    ids = sorted(truth)
    for batch in pipeline_for(stored(store), "validation", output="audio"):
        assert "features" not in batch
        for row, audio, length in zip(batch["index"], batch["audio"], batch["audio_lengths"], strict=True):
            assert np.array_equal(audio[:length] * 32768, truth[ids[row]][0] if row >= 0 else [0])
            assert not audio[length:].any()


def test_log_mel_shards_have_no_waveform(stored):
    with pytest.raises(feedline.ConfigError, match="store: pcm"):
        pipeline_for(stored(), output="audio")


def test_inference_on_a_file_gives_what_training_saw(stored, corpus):
    builder = builder_for(stored("flac"), normalize="corpus")
    assert np.array_equal(builder.feature_extractor()(corpus / "1/7/1-7-0003.flac"), real_rows(builder.pipeline())[3])


@pytest.mark.parametrize(("normalize", "dtype"), [("corpus", "float32"), ("none", "float32"), ("none", "float16")])
def test_spec_augment_masks_whole_bands_and_spans_within_its_limits(stored, normalize, dtype):
    masks = {"frequency_masks": 1, "frequency_width": 9, "time_masks": 1, "time_width": 12, "time_share": "20%"}
    options = {"normalize": normalize, "dtype": dtype}
    plain = real_rows(pipeline_for(stored(), **options))
    fill = np.concatenate(list(plain.values())).mean(axis=0, dtype=np.float64)
    pipeline = pipeline_for(stored(), augment=[{"spec_augment": masks}], **options)
    bands, spans = set(), set()
    for _ in range(10):
        for row, features in real_rows(pipeline).items():
            filled = np.abs(features - fill) < 0.01
            band, span = np.flatnonzero(filled.all(axis=0)), np.flatnonzero(filled.all(axis=1))
            assert set(np.diff(band)) | set(np.diff(span)) <= {1}
            assert len(span) <= len(features) * 0.2
            expected = plain[row].copy()
            expected[:, band], expected[span] = features[:, band], features[span]
            assert np.array_equal(features, expected)
            bands.add(len(band))
            spans.add(len(span))
    assert (bands, spans) == (set(range(10)), set(range(13)))
    for batch in pipeline:
        assert not any(
            rows[length:].any() for rows, length in zip(batch["features"], batch["feature_lengths"], strict=True)
        )


def test_masks_follow_the_example_not_the_batch_and_spare_other_splits(stored):
    def masked(**options):
        return real_rows(pipeline_for(stored(), augment=["spec_augment"], **options))

    whole, part, reseeded = masked(), masked(rank=1, world_size=2, batch={"size": 6}), masked(seed=1)
    assert all(np.array_equal(whole[row], part[row]) for row in part)
    assert not any(np.array_equal(whole[row], reseeded[row]) for row in whole)
    assert epoch_of(pipeline_for(stored(), "validation", augment=["spec_augment"])) == epoch_of(
        pipeline_for(stored(), "validation")
    )


def test_text_that_ctc_cannot_align_is_left_out_of_training_only(tmp_path):
    # 9 frames, which a stride of 2 makes 5.
    for name, text in {"fits": "ABCDE", "long": "ABCDEA", "repeat": "ABBCD", "val": "ABCDEABCDE"}.items():
        write_audio(tmp_path / f"in/{name}.wav", noise(1280))
        (tmp_path / f"in/{name}.txt").write_text(text)
    build(tmp_path / "in", tmp_path / "out", splits={"validation": ["val"]})
    with pytest.warns(feedline.FeedlineWarning, match="2 of 3 training examples.*'long'") as caught:
        assert list(real_rows(pipeline_for(tmp_path / "out", ctc_stride=2))) == [0]
    assert caught[0].filename.endswith("support.py")
    assert list(real_rows(pipeline_for(tmp_path / "out", "validation", ctc_stride=2))) == [3]
    with pytest.raises(feedline.ConfigError, match="Lower the stride"):
        pipeline_for(tmp_path / "out", ctc_stride=3)


def test_an_example_longer_than_the_batch_gets_one_to_itself(stored):
    with pytest.warns(feedline.FeedlineWarning, match="batch to itself"):
        pipeline = pipeline_for(stored(), batch={"seconds": 1})
    assert sorted(real_rows(pipeline)) == list(range(28))
