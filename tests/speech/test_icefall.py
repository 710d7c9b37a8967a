"""icefall's recipe and its steps, against Lhotse's."""

import random
import warnings

import numpy as np
import pytest
import soxr
from scipy import stats

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from tests.support import build, builder_for, epoch_of, needs, noise, pipeline_for, write_audio

KALDI = {"kaldi": {"snip_edges": False, "scale": 1}, "max_hz": 7600}
MASKS = {"frequency_width": 26, "time_masks": 10, "time_total": "15%", "fill": "utterance", "probability": 0.9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Utterances of 1.5, 7.5 and 16 s, and noise of 2 and 20 s, each as features and as samples."""
    root = tmp_path_factory.mktemp("icefall")
    for name, lengths in {"speech": (1.5, 7.5, 16), "noise": (2, 20)}.items():
        for number, seconds in enumerate(lengths):
            samples = noise(int(16000 * seconds), seed=len(name) + number)
            swelling = samples * (1.1 + np.sin(np.arange(len(samples)) / 3000)) / 2.2
            write_audio(root / f"in/{name}/{number}.wav", swelling.astype(np.int16))
        for store in ("logmel", "pcm"):
            build(root / f"in/{name}", root / f"{name}-{store}", workers=0, speech=KALDI | {"store": store})
    return root


def rows(dataset, epochs=1, key="features", **settings):
    """Each served row without its padding, with its row of the dataset."""
    pipeline = pipeline_for(dataset, batch={"size": 1}, **settings)
    for batch in (batch for _ in range(epochs) for batch in pipeline):
        yield int(batch["index"][0]), batch[key][0, : batch[f"{key.removesuffix('s')}_lengths"][0]]


def assert_alike(ours, theirs):
    assert stats.ks_2samp(ours, theirs).pvalue > 0.001


@pytest.fixture
def transforms():
    torch = needs("torch")
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # Lhotse draws from all three.
        seed(0)
    return needs("lhotse.dataset.signal_transforms")


def test_masks_cover_as_much_as_lhotses_and_hold_the_same_value(folder, transforms):
    torch = needs("torch")
    plain = dict(rows(folder / "speech-logmel"))
    reference = transforms.SpecAugment(time_warp_factor=None)

    def covered(row, masked):
        changed = masked != plain[row]
        np.testing.assert_allclose(masked[changed], plain[row].mean(), rtol=1e-5)
        return changed.all(axis=1).mean(), changed.all(axis=0).mean()

    served = rows(folder / "speech-logmel", 1000, augment=[{"spec_augment": MASKS}])
    ours = np.array([(row, *covered(row, masked)) for row, masked in served])
    for row, features in plain.items():
        theirs = np.array([covered(row, reference(torch.from_numpy(features)[None])[0].numpy()) for _ in range(1000)])
        own = ours[ours[:, 0] == row, 1:]
        assert own[:, 0].max() <= 0.15
        assert_alike(own[:, 0], theirs[:, 0])
        assert_alike(own[:, 1], theirs[:, 1])


def test_a_time_warp_equals_lhotses_and_is_drawn_alike(folder, transforms, monkeypatch):
    torch = needs("torch")
    from feedline.speech import feature_steps

    plain = dict(rows(folder / "speech-logmel"))
    drawn, draw = [], feature_steps.draw_warps

    def recorded(step, draws, lengths):
        warps = draw(step, draws, lengths)
        drawn.extend(warps[lengths == 750].tolist())
        return warps

    monkeypatch.setattr(feature_steps, "draw_warps", recorded)
    served = list(rows(folder / "speech-logmel", 20, augment=["time_warp"], threads=1))
    np.testing.assert_array_equal([each for row, each in served if row == 0], [plain[0]] * 20)  # Too short.
    for warped, points in zip((each for row, each in served if row == 1), drawn, strict=False):
        with monkeypatch.context() as patch:
            patch.setattr(np.random, "randint", lambda *_, points=iter(points): next(points))  # noqa: B008
            expected = transforms.time_warp(torch.from_numpy(plain[1]).double(), 80)
        np.testing.assert_allclose(warped, expected, atol=1e-4)

    for _ in rows(folder / "speech-logmel", 1000, augment=[{"time_warp": {"probability": 0.9}}]):
        pass
    theirs, randint = [], np.random.randint
    monkeypatch.setattr(np.random, "randint", lambda *limits: theirs.append(randint(*limits)) or theirs[-1])
    for _ in range(1000):
        transforms.time_warp(torch.zeros(750, 1), 80)
    ours, theirs = np.array(drawn[30:]), np.reshape(theirs, (-1, 2))
    assert (ours[:, 0] > 0).mean() == pytest.approx(0.9, abs=0.03)
    ours = ours[ours[:, 0] > 0]
    assert_alike(ours[:, 0], theirs[:, 0])
    assert_alike(np.diff(ours)[:, 0], np.diff(theirs)[:, 0])


def snr_of(clean, mixed):
    energy = np.exp(clean.astype(float)).sum()
    return 10 * np.log10(energy / (np.exp(mixed.astype(float)).sum() - energy))


def test_noise_in_stored_features_has_lhotses_values(folder, tmp_path):
    lhotse = needs("lhotse")
    build(folder / "in/speech/1.wav", tmp_path / "speech", workers=0, speech=KALDI)
    build(write_audio(tmp_path / "a.wav", noise(120_000)), tmp_path / "noise", workers=0, speech=KALDI)
    clean, added = (feedline.Dataset.open(tmp_path / name)[0]["features"] for name in ("speech", "noise"))
    mixer = lhotse.features.FeatureMixer(lhotse.Fbank(), clean, 0.01)
    mixer.add_to_mix(added, 16000, snr=12)
    step = {"noise": {"dataset": tmp_path / "noise", "snr_db": 12, "probability": 1}}
    ((_, mixed),) = rows(tmp_path / "speech", augment=[step])
    np.testing.assert_allclose(mixed, mixer.mixed_feats, atol=1e-4)


def test_noise_is_mixed_as_often_and_as_loudly_as_lhotses(folder, tmp_path):
    lhotse = needs("lhotse")
    speech, noises = (
        lhotse.CutSet.from_cuts(
            [lhotse.Recording.from_file(folder / f"in/{name}/1.wav").to_cut()]
        ).compute_and_store_features(lhotse.Fbank(), tmp_path / name, storage_type=lhotse.NumpyFilesWriter)
        for name in ("speech", "noise")
    )
    mix = lhotse.dataset.CutMix(noises, snr=(10, 20), p=0.5, preserve_id=True)
    clean = speech[0].load_features()
    mixed = (mix(speech)[0].load_features() for _ in range(400))
    theirs = [snr_of(clean, each) for each in mixed if not np.array_equal(each, clean)]
    plain = dict(rows(folder / "speech-logmel"))
    served = rows(folder / "speech-logmel", 200, augment=[{"noise": {"dataset": folder / "noise-logmel"}}])
    ours = [snr_of(plain[row], each) for row, each in served if not np.array_equal(each, plain[row])]
    assert_alike(ours, theirs)
    assert stats.fisher_exact([[len(ours), 600 - len(ours)], [len(theirs), 400 - len(theirs)]]).pvalue > 0.001


def test_short_noise_starts_over(folder, tmp_path):
    build(folder / "in/noise/0.wav", tmp_path / "noise", workers=0, speech=KALDI)
    plain = dict(rows(folder / "speech-logmel"))[1].astype(float)
    step = {"noise": {"dataset": tmp_path / "noise", "snr_db": -30, "probability": 1}}
    added = np.exp(dict(rows(folder / "speech-logmel", augment=[step]))[1]) - np.exp(plain)
    np.testing.assert_allclose(added[200:], added[:-200], rtol=0.02)
    assert not np.allclose(added[100:], added[:-100], rtol=0.5)


def test_noise_is_drawn_by_its_duration(folder):
    plain = dict(rows(folder / "speech-logmel"))[1].astype(float)
    step = {"noise": {"dataset": folder / "noise-logmel", "snr_db": -30, "probability": 1}}
    served = (each for row, each in rows(folder / "speech-logmel", 300, augment=[step]) if row == 1)
    # Only the noise of 2 s, beside that of 20, starts over within the utterance.
    short = sum(
        np.allclose(added[200:], added[:-200], rtol=0.05) for added in (np.exp(each) - np.exp(plain) for each in served)
    )
    assert stats.binomtest(short, 300, 2 / 22).pvalue > 0.001


def test_reverberation_equals_lhotses(folder, tmp_path):
    lhotse = needs("lhotse")
    response = noise(3000) * np.exp(-np.arange(3000) / 400) * (np.arange(3000) > 50)
    response[50] = 30000
    path = write_audio(tmp_path / "room.wav", response.astype(np.int16))
    build(path, tmp_path / "rooms", workers=0, speech={"store": "pcm"})
    step = {"reverb": {"dataset": tmp_path / "rooms", "probability": 1}}
    for row, audio in rows(folder / "speech-pcm", key="audio", output="audio", augment=[step]):
        recording = lhotse.Recording.from_file(folder / f"in/speech/{row}.wav")
        expected = recording.reverb_rir(lhotse.Recording.from_file(path)).load_audio()[0]
        np.testing.assert_allclose(audio, expected, atol=1e-5)


def test_speeds_are_stored_as_copies_of_the_train_split_alone(corpus, truth, tmp_path):
    settings = {"speech": {"store": "pcm"}, "splits": {"validation": "5-*"}}
    build(corpus, tmp_path / "out", workers=0, **settings)
    settings["speech"] |= {"speeds": [0.9, 1, 1.1]}
    config = load_config({"dataset": tmp_path / "out", "preprocess": {"source": corpus, **settings}})
    assert [Job(config, workers=0).run().to_dict()["reused"] for _ in range(2)] == [35, 91]
    with warnings.catch_warnings(action="error", category=feedline.FeedlineWarning):  # It is not stale.
        dataset = feedline.DatasetBuilder(config.model_dump(mode="json")).prepare()
    assert sum(example["split"] == "validation" for example in dataset) == 7
    for example in dataset:
        name, _, speed = example["id"].partition("_sp")
        samples, text = truth[name]
        expected = soxr.resample(samples / 32768, 16000 * float(speed), 16000) if speed else samples / 32768
        assert (example["text"], example["speaker"]) == (text, name[0])
        assert len(example["audio"]) == round(len(samples) / float(speed or 1))
        np.testing.assert_allclose(example["audio"][:4000], expected[:4000], atol=1e-4)
    with pytest.raises(feedline.ConfigError, match="in both training and validation"):
        pipeline_for(tmp_path / "out", fold={"index": 0, "count": 2})


def test_a_corpus_that_has_copies_already_is_refused(tmp_path):
    write_audio(tmp_path / "in/a_sp0.9.wav")
    with pytest.raises(feedline.ConfigError, match="has such copies already"):
        build(tmp_path / "in", tmp_path / "out", workers=0, speech={"speeds": [0.9, 1]})


@pytest.mark.parametrize("store", ["logmel", "pcm"])
def test_the_preset_is_its_steps_and_resumes_on_another_world_size(folder, store):
    dataset, noises = folder / f"speech-{store}", folder / f"noise-{store}"
    steps = [{"noise": {"dataset": noises}}, {"time_warp": {"probability": 0.9}}, {"spec_augment": MASKS}]
    batch = {"size": 2, "buckets": 1}
    whole = pipeline_for(dataset, augment=["speed"] * (store == "pcm") + steps, batch=batch)
    expected = [each for _ in range(5) for each in whole]
    ranks = [
        pipeline_for(dataset, rank=rank, world_size=2, augment=[{"icefall": {"noise": noises}}], batch=batch)
        for rank in range(2)
    ]
    for pipeline in ranks:
        pipeline.load_state_dict(whole.state_dict(step=1))
    resumed = [parts for _ in range(5) for parts in zip(*ranks, strict=True)]
    for parts, each in zip(resumed, expected[1:], strict=True):
        np.testing.assert_array_equal(np.concatenate([part["features"] for part in parts]), each["features"])
    assert len({each["features"].tobytes() for each in expected}) > 8


def test_steps_on_stored_features_equal_those_on_computed_ones(folder):
    settings = {"augment": ["time_warp", {"spec_augment": MASKS}], "normalize": "utterance", "stack": 2}
    for stored, computed in zip(
        *(pipeline_for(folder / f"speech-{s}", **settings) for s in ("logmel", "pcm")), strict=True
    ):
        np.testing.assert_allclose(stored["features"], computed["features"], atol=0.02)


def test_masks_with_a_total_are_the_same_on_a_device(folder):
    needs("torch")
    settings = {"augment": [{"spec_augment": MASKS | {"fill": "corpus"}}]}
    host, device = (pipeline_for(folder / "speech-logmel", **settings) for _ in range(2))
    assert epoch_of(device.as_torch()) == epoch_of(host)


def test_a_quadratic_cost_allows_as_many_rows_as_lhotses(tmp_path):
    constraint = needs("lhotse.dataset.sampling.base").TimeConstraint
    cut = needs("lhotse.testing.dummies").dummy_cut
    clips = [{"audio": noise(160 * n - 1), "sample_rate": 16000} for n in (50, 400) for _ in range(84)]
    build({"examples": clips}, tmp_path / "out", workers=0, kind="speech")
    pipeline = builder_for(tmp_path / "out", batch={"seconds": 27, "quadratic_seconds": 2}).pipeline()
    served = {batch["features"].shape[:2] for batch in pipeline}
    for count, frames in served:
        theirs = constraint(max_duration=27, quadratic_duration=2)
        while not theirs.close_to_exceeding():
            theirs.add(cut(0, duration=frames / 100))
        assert -(-84 // count) == -(-84 // theirs.num_cuts)
    assert served == {(42, 50), (2, 400)}
    with pytest.warns(feedline.FeedlineWarning, match="84 examples of train exceed"):
        builder_for(tmp_path / "out", batch={"seconds": 9, "quadratic_seconds": 2}).pipeline()
    with pytest.raises(feedline.ConfigError, match="quadratic_seconds was 2"):
        builder_for(tmp_path / "out", batch={"seconds": 27}).pipeline().load_state_dict(pipeline.state_dict())


def test_steps_that_do_not_fit_are_explained(folder, stored):
    for dataset, augment, cause in [
        (
            folder / "speech-logmel",
            [{"icefall": {"noise": folder / "noise-pcm"}}],
            "differs from the speech in `store`",
        ),
        (folder / "speech-logmel", [{"noise": {"dataset": stored()}}], "differs from the speech in `min_hz`"),
        (folder / "speech-logmel", ["noise"], "give `noise.dataset`"),
        (folder / "speech-logmel", ["speed"], "store copies with"),
        (folder / "speech-logmel", ["icefall", "time_warp"], "`time_warp` twice"),
        (folder / "speech-logmel", ["icefall", "spec_augment"], "two values of `fill`"),
        (folder / "speech-pcm", [{"reverb": folder / "in"}], "`reverb.dataset`: .* is not a dataset"),
    ]:
        with pytest.raises(feedline.ConfigError, match=cause):
            pipeline_for(dataset, augment=augment)
