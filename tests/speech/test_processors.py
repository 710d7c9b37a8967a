"""`pipeline.processor`, against each model's own processor and collator."""

import json

import numpy as np
import pytest
import soundfile

import feedline
from tests.pretrained import WAV2VEC2, WHISPER, processor_of
from tests.support import build, builder_for, cli_in_process, epoch_of, needs, noise, on_host, pipeline_for, write_audio

pytestmark = pytest.mark.slow
ENGLISH = {"name": WHISPER, "language": "en", "task": "transcribe"}


@pytest.fixture(scope="module")
def librispeech(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("librispeech")

    def get(**speech):
        out = root / "-".join(speech.values())
        if not out.exists():
            build(real_data / "librispeech", out, speech=speech)
        return out

    return get


def originals(real_data, dataset, batch):
    """Each real row's audio and text, from the corpus's own files."""
    dataset = feedline.Dataset.open(dataset)
    for row in batch["index"][batch["index"] >= 0]:
        (path,) = (real_data / "librispeech").rglob(dataset[row]["id"] + ".flac")
        lines = next(path.parent.glob("*.trans.txt")).read_text().splitlines()
        yield soundfile.read(path, dtype="float32")[0], dict(line.split(" ", 1) for line in lines)[path.stem]


def collated(processor, examples):
    """As Hugging Face's fine-tuning examples do: each example through the processor, and then padding."""
    name = processor.feature_extractor.model_input_names[0]
    inputs = [{name: processor.feature_extractor(audio, sampling_rate=16000)[name][0]} for audio, _ in examples]
    batch = processor.feature_extractor.pad(inputs, return_tensors="np")
    labels = processor.tokenizer.pad(
        [{"input_ids": processor.tokenizer(text).input_ids} for _, text in examples],
        return_tensors="np",
        return_attention_mask=True,
    )
    ids = np.where(labels.attention_mask, labels.input_ids, -100)
    return {**batch, "labels": ids[:, 1:] if name == "input_features" else ids}


def assert_same_inputs(batch, expected):
    real = batch["index"] >= 0
    assert batch.keys() & {"input_features", "input_values", "attention_mask", "labels"} == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(batch[key][real], values, atol=1e-3, rtol=0, err_msg=key)
    assert (batch["labels"][~real] == -100).all()
    assert batch["labels"].dtype == np.int64


@pytest.mark.filterwarnings("ignore:.*cannot take some")
@pytest.mark.parametrize(
    ("settings", "speech"),
    [(ENGLISH, {"store": "flac"}), (ENGLISH, {"whisper": "true"}), ({"name": WAV2VEC2}, {"store": "pcm"})],
    ids=["whisper", "stored", "wav2vec2"],
)
def test_librispeech_equals_the_models_own_processor(real_data, librispeech, settings, speech):
    processor = processor_of(settings["name"], **{key: settings[key] for key in settings.keys() - {"name"}})
    dataset = librispeech(**speech)
    served = 0
    for batch in pipeline_for(dataset, processor=settings, batch={"size": 16}):
        examples = list(originals(real_data, dataset, batch))
        assert_same_inputs(batch, collated(processor, examples))
        served += len(examples)
    seconds = [soundfile.info(path).duration for path in (real_data / "librispeech").rglob("*.flac")]
    assert served == sum(each <= 30 or settings is not ENGLISH for each in seconds)
    one = builder_for(dataset, processor=settings).feature_extractor()(examples[0][0])
    row = batch["input_features" if settings is ENGLISH else "input_values"][0]
    np.testing.assert_allclose(one, row[: len(one)], atol=5e-4 * ("whisper" in speech), rtol=0)


@pytest.mark.parametrize("settings", [ENGLISH, {"name": WAV2VEC2}], ids=["whisper", "wav2vec2"])
def test_the_loss_and_the_transcripts_are_those_from_its_own_collator(real_data, librispeech, settings):
    torch = needs("torch")
    transformers = needs("transformers")
    is_whisper = settings is ENGLISH
    processor = processor_of(settings["name"], **{key: settings[key] for key in settings.keys() - {"name"}})
    kind = transformers.WhisperForConditionalGeneration if is_whisper else transformers.Wav2Vec2ForCTC
    model = kind.from_pretrained(settings["name"]).eval()
    dataset = librispeech(store="pcm")
    pipeline = pipeline_for(dataset, processor=settings, max_seconds=2.9, batch={"size": 4, "buckets": 1})
    batch = min(pipeline, key=lambda batch: batch["weight"].sum())
    examples = list(originals(real_data, dataset, batch))
    assert 1 < len(examples) < 4  # Not full, so that filler rows would show.
    results = []
    for arrays in (batch, own := collated(processor, examples)):
        inputs = {key: torch.from_numpy(arrays[key]) for key in own}
        with torch.no_grad():
            output = model(**inputs)
            real = next(iter(inputs.values()))[: len(examples)]
            ids = model.generate(real, language="en", max_new_tokens=30) if is_whisper else output.logits.argmax(-1)
        results.append((output.loss.item(), processor.batch_decode(ids, skip_special_tokens=is_whisper)))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-3)
    assert results[0][1] == results[1][1]
    said = " ".join(text for _, text in examples).split()
    assert sum(word in " ".join(results[0][1]).upper() for word in said) > len(said) / 2


def write_clips(folder, *clips):
    """Each is (samples, text, locale, task)."""
    rows = ["path,text,locale,task"]
    for number, (samples, *cells) in enumerate(clips):
        rows.append(",".join([write_audio(folder / f"{number}.wav", noise(samples, number)).name, *cells]))
    (folder / "clips.csv").write_text("\n".join(rows))
    build({"path": folder / "clips.csv", "fields": "all"}, folder / "out", workers=0, speech={"store": "pcm"})
    return folder / "out"


def test_the_language_and_the_task_can_come_from_fields(tmp_path):
    clips = [(900, "Grüß Gott", "German", "translate"), (800, "你好", "zh-CN", "transcribe")]
    settings = {"name": WHISPER, "language_field": "locale", "task_field": "task"}
    (batch,) = pipeline_for(write_clips(tmp_path, *clips), processor=settings, shuffle=False)
    for row, (language, (_, text, _, task)) in enumerate(zip(["de", "zh"], clips, strict=True)):
        expected = processor_of(WHISPER, language=language, task=task).tokenizer(text).input_ids[1:]
        assert batch["labels"][row, : batch["label_lengths"][row]].tolist() == expected
    for language in ("klingon", "yue"):  # The second came with a later Whisper.
        with pytest.raises(feedline.ConfigError, match=f"has no language '{language}'"):
            pipeline_for(tmp_path / "out", processor={"name": WHISPER, "language": language})


@pytest.mark.parametrize(
    ("model", "left_out"),
    [
        (WHISPER, {"longer than the model's 30 s": 1, "with more labels than the model's 448": 1}),
        (
            WAV2VEC2,
            {
                "shorter than the model's first frame of 400 samples": 1,
                "with more labels than CTC can align with the model's frames": 2,
            },
        ),
    ],
)
def test_what_the_model_cannot_take_is_left_out_and_counted(tmp_path, model, left_out):
    processor_of(model)
    clips = [(480_000, "A"), (480_001, "A"), (9000, "A " * 447), (399, "A"), (1039, "AA"), (1040, "AA")]
    dataset = write_clips(tmp_path, *((*clip, "en", "transcribe") for clip in clips))
    with pytest.warns(feedline.FeedlineWarning, match="cannot take some of the 6 examples"):
        served = sum(batch["weight"].sum() for batch in pipeline_for(dataset, processor=model))
    assert served == 6 - sum(left_out.values())
    (tmp_path / "config.yaml").write_text(json.dumps({"dataset": "out", "pipeline": {"processor": model}}))
    printed = cli_in_process("inspect", tmp_path / "config.yaml", "--preview", tmp_path / "a.png").stdout
    assert all(f"left out, {cause}: {count}" in printed for cause, count in left_out.items())


def test_a_folder_with_128_mels_and_a_mask_is_read_from_beside_the_config(tmp_path):
    processor = processor_of(WHISPER)
    processor.feature_extractor = needs("transformers").WhisperFeatureExtractor(128, return_attention_mask=True)
    processor.save_pretrained(tmp_path / "model")
    write_clips(tmp_path, (16_001, "Hello.", "en", "transcribe"))
    (tmp_path / "config.yaml").write_text("dataset: out\npipeline: {processor: model, output: both, batch: {size: 2}}")
    (batch,) = feedline.DatasetBuilder(tmp_path / "config.yaml").pipeline()
    expected = processor.feature_extractor(batch["audio"][0], sampling_rate=16000, return_attention_mask=True)
    assert_same_inputs(batch, {**expected, "labels": [processor.tokenizer("Hello.").input_ids[1:]]})


@pytest.fixture
def masked_model(tmp_path):
    """A tiny wav2vec2 that takes a mask, as the large ones do."""
    transformers = needs("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": [8] * 7}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(feat_extract_norm="layer", **sizes)).eval()
    processor = processor_of(WAV2VEC2)
    processor.feature_extractor.return_attention_mask = True
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    return model, processor


@pytest.mark.parametrize("transforms", [[], [lambda example: example]], ids=len)
def test_filler_rows_change_no_ctc_loss(stored, masked_model, tmp_path, transforms):
    model, processor = masked_model
    settings = {"processor": tmp_path / "model", "batch": {"size": 9, "last": "pad"}, "transforms": transforms}
    pipeline = pipeline_for(stored("pcm"), "validation", **settings)
    (batch,) = pipeline.as_torch()
    dataset = feedline.Dataset.open(stored("pcm"))
    own = collated(processor, [(dataset[row]["audio"], dataset[row]["text"]) for row in batch["index"][:7].tolist()])
    assert_same_inputs(on_host(batch), own)
    losses = [model(**{key: batch[key][:rows] for key in own}).loss.item() for rows in (9, 7)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    with pytest.warns(feedline.FeedlineWarning, match="counts filler rows"):
        pipeline_for(stored("pcm"), processor=WAV2VEC2, batch={"size": 9, "last": "pad"})


def test_the_datasets_tokens_stand_in_for_a_tokenizer_only_where_that_can_be_meant(
    stored, corpus, masked_model, tmp_path
):
    (tmp_path / "model/vocab.json").unlink()
    with pytest.raises(feedline.ConfigError, match="its CTC head has ids of its own"):
        pipeline_for(stored("pcm"), processor=tmp_path / "model")
    build(corpus, tmp_path / "out", workers=0, speech={"store": "pcm", "vocabulary": {"ids": "renumber"}})
    batch = next(iter(pipeline_for(tmp_path / "out", processor=tmp_path / "model")))
    labels = np.where(batch["tokens"] > 0, batch["tokens"], -100)
    np.testing.assert_array_equal(batch["labels"], labels[:, : batch["token_lengths"].max()])
    needs("transformers").Wav2Vec2Config(architectures=["Wav2Vec2ForPreTraining"]).save_pretrained(tmp_path / "model")
    with pytest.warns(feedline.FeedlineWarning, match="the labels are the dataset's own tokens"):
        pipeline_for(stored("pcm"), processor=tmp_path / "model")


def unchanged(values):
    return values


@pytest.mark.parametrize("model", [WHISPER, WAV2VEC2])
@pytest.mark.parametrize("per", ["example", "batch"])
def test_ranks_get_the_rows_of_the_global_batch_through_a_transform_and_a_config_written_out(stored, model, per):
    processor_of(model)
    settings = {"processor": model, "augment": ["speed"], "batch": {"size": 9, "buckets": 1}, "masks": True}
    config = builder_for(
        stored("pcm"), transforms=[{"function": f"{__name__}:unchanged", "per": per}], **settings
    ).config
    ranks = [feedline.DatasetBuilder(config).pipeline(rank=rank, world_size=3) for rank in range(3)]
    for whole, *parts in zip(pipeline_for(stored("pcm"), **settings), *ranks, strict=True):
        for rank, part in enumerate(parts):
            real = part["index"] >= 0
            assert len(real) == -(-len(whole["index"]) // 3)
            assert (part["labels"][~real] == -100).all()
            for key in whole.keys() - {"global_weight"}:
                np.testing.assert_array_equal(part[key][real], whole[key][rank::3][: real.sum()], err_msg=key)


def test_whisper_in_float16_has_a_mask_of_frames_and_counts_labels_for_max_tokens(stored):
    tokenizer = processor_of(WHISPER).tokenizer
    settings = {"processor": WHISPER, "max_tokens": 5, "masks": True, "augment": [{"time_warp": {"window": 9}}]}
    pipelines = (pipeline_for(stored("pcm"), dtype=dtype, **settings) for dtype in ("float32", "float16"))
    served = 0
    for wide, narrow in zip(*pipelines, strict=True):
        np.testing.assert_array_equal(narrow["input_features"], wide["input_features"].astype(np.float16), strict=True)
        np.testing.assert_array_equal(wide["feature_mask"], np.arange(3000) < wide["feature_lengths"][:, None])
        served += wide["weight"].sum()
    texts = [each["text"] for each in feedline.Dataset.open(stored("pcm")) if each["split"] == "train"]
    assert 0 < served == sum(len(ids) - 1 <= 5 for ids in tokenizer(texts).input_ids) < len(texts)


def test_text_that_the_tokenizer_lacks_is_named_and_can_be_normalised(tmp_path):
    expected = processor_of(WAV2VEC2).tokenizer("HE SAT").input_ids
    dataset = write_clips(tmp_path, (9000, "He sat.", "en", "transcribe"))
    with pytest.warns(feedline.FeedlineWarning, match="5 of the 7 labels of train are <unk>"):
        pipeline_for(dataset, processor=WAV2VEC2)
    speech = {"store": "pcm", "vocabulary": {"normalize": ["upper", "no_punctuation"]}}
    build({"path": tmp_path / "clips.csv", "fields": "all"}, dataset, workers=0, speech=speech)
    assert next(iter(pipeline_for(dataset, processor=WAV2VEC2)))["labels"].tolist() == [expected]


@pytest.mark.parametrize(("model", "augment"), [(WHISPER, ["icefall", "noise"]), (WAV2VEC2, ["speed", "gain"])])
def test_it_resumes_and_every_framework_gets_the_same_batches(stored, model, augment):
    processor_of(model)
    settings = {"processor": model, "augment": augment, "masks": True}
    pipeline = pipeline_for(stored("pcm"), **settings)
    expected = epoch_of(pipeline)
    resumed = pipeline_for(stored("pcm"), **settings)
    resumed.load_state_dict(pipeline.state_dict(step=3))
    assert epoch_of(resumed) == expected[3:]
    for module, method in {"tensorflow": "as_tf", "torch": "as_torch"}.items():
        needs(module)
        resumed.load_state_dict(pipeline.state_dict(step=0))
        assert epoch_of(getattr(resumed, method)()) == expected
    with pytest.raises(feedline.ConfigError, match="another stream of batches"):
        pipeline_for(stored("pcm"), augment=augment).load_state_dict(pipeline.state_dict())


def test_models_and_datasets_that_do_not_fit_are_explained(stored, corpus, tmp_path):
    processor_of(WHISPER)
    transformers = needs("transformers")
    transformers.Wav2Vec2BertConfig().save_pretrained(tmp_path / "bert")
    transformers.ASTFeatureExtractor().save_pretrained(tmp_path / "ast")
    build(corpus, tmp_path / "slow", speech={"sample_rate": 8000, "store": "pcm"})
    for dataset, settings, cause in [
        (stored("pcm"), {"processor": tmp_path / "bert"}, "of the type 'wav2vec2-bert', which is not supported"),
        (
            stored("pcm"),
            {"processor": tmp_path / "ast"},
            "has the extractor ASTFeatureExtractor, which is not supported",
        ),
        (stored("pcm"), {"processor": tmp_path / "absent"}, "absent is not a folder"),
        (stored("pcm"), {"processor": corpus}, "cannot be read"),
        (stored("pcm"), {"processor": "not a name"}, "is no folder, and cannot be loaded"),
        (stored("pcm"), {"processor": WHISPER, "normalize": "corpus"}, "remove `normalize`"),
        (stored("pcm"), {"processor": WAV2VEC2, "augment": ["icefall"]}, "`icefall` is for features"),
        (stored("pcm"), {"processor": {"name": WAV2VEC2, "task": "translate"}}, "is for Whisper"),
        (stored("pcm"), {"processor": {"name": WAV2VEC2, "language": "deu"}}, "no vocabulary for 'deu'"),
        (stored(), {"processor": WHISPER}, "whisper: true, mels: 80"),
        (tmp_path / "slow", {"processor": WHISPER}, "sample_rate: 16000"),
    ]:
        with pytest.raises(feedline.FeedlineError, match=cause):
            pipeline_for(dataset, **settings)
