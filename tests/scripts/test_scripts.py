import re

import pytest

import feedline
from tests.support import ROOT, needs, python

SOURCES = {"librispeech.yaml": "librispeech", "spoken_digits.yaml": "spoken-digits"}


def overrides(config, real_data, tmp_path):
    return [f"dataset={tmp_path / 'shards'}", f"preprocess.source.path={real_data / SOURCES[config]}"]


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_each_example_config_runs_on_real_data(config, real_data, tmp_path):
    builder = feedline.DatasetBuilder(ROOT / "configs" / config, overrides=overrides(config, real_data, tmp_path))
    dataset, vocabulary = builder.prepare(), builder.vocabulary()
    assert len(dataset.splits) == 2
    for split, count in dataset.splits.items():
        rows = [pair for batch in builder.pipeline(split) for pair in zip(batch["index"], batch["tokens"], strict=True)]
        assert [vocabulary.decode(tokens) == dataset[row]["text"] for row, tokens in rows if row >= 0] == [True] * count


def test_training_then_transcribing(real_data, tmp_path):
    needs("tensorflow")
    settings = [f"--set={setting}" for setting in overrides("spoken_digits.yaml", real_data, tmp_path)]
    model = ("--epochs=1", "--units=8", "--depth=1", "--cell=lstm", "--accumulate=2", "--out", tmp_path / "run")
    training = python(ROOT / "scripts/train_speech.py", ROOT / "configs/spoken_digits.yaml", *settings, *model)
    assert re.search(r"test: CER [\d.]+%, WER [\d.]+% on 300 examples", training.stdout), training.stderr
    audio = real_data / "spoken-digits/7_theo_0.wav"
    transcription = python(ROOT / "scripts/transcribe.py", tmp_path / "run", audio)
    assert transcription.stdout.startswith(f"{audio}\t"), transcription.stderr


def test_the_speed_benchmark_runs(real_data):
    needs("tensorflow")
    options = ("--librispeech", real_data / "librispeech", "--hours=0.02", "--rounds=1", "--seconds=0")
    result = python(ROOT / "scripts/benchmark_speech.py", *options)
    assert re.search(r"as_tf / tf\.data, bucket_by_sequence_length: \d", result.stdout), result.stderr
