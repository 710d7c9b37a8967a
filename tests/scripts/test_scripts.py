import json
import re

import nibabel
import numpy as np
import pytest
import scipy.spatial

import feedline
from feedline.series import Scaler
from tests.backends.routes import MODULES
from tests.support import ROOT, needs, python, python_in_process

SOURCES = {
    "ett.yaml": "series",
    "librispeech.yaml": "librispeech",
    "spoken_digits.yaml": "spoken-digits",
    "digit_classifier.yaml": "spoken-digits",
    "hippocampus_patches.yaml": "hippocampus",
    "hippocampus_dqn_cpu.yaml": "hippocampus",
    "hippocampus_unet.yaml": "hippocampus",
}


@pytest.fixture
def in_process(monkeypatch):
    """Runs a script on this process's Keras. The speech and DQN scripts test the start and the exit."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return python_in_process


def overrides(config, real_data, tmp_path):
    return [f"dataset={tmp_path / 'shards'}", f"preprocess.source.path={real_data / SOURCES[config]}"]


def test_every_example_config_has_a_test_here():
    assert {path.name for path in (ROOT / "configs").iterdir()} == {*SOURCES, "landmark_dqn.yaml"}


@pytest.mark.parametrize("config", ["librispeech.yaml", "spoken_digits.yaml"])
def test_the_speech_configs_run_on_real_data(config, real_data, tmp_path):
    builder = feedline.DatasetBuilder(ROOT / "configs" / config, overrides=overrides(config, real_data, tmp_path))
    dataset, vocabulary = builder.prepare(), builder.vocabulary()
    assert len(dataset.splits) == 2
    for split, count in dataset.splits.items():
        rows = [pair for batch in builder.pipeline(split) for pair in zip(batch["index"], batch["tokens"], strict=True)]
        assert [vocabulary.decode(tokens) == dataset[row]["text"] for row, tokens in rows if row >= 0] == [True] * count


def test_the_patch_config_runs_on_real_data(real_data, tmp_path):
    config = "hippocampus_patches.yaml"
    builder = feedline.DatasetBuilder(ROOT / "configs" / config, overrides=overrides(config, real_data, tmp_path))
    assert builder.prepare().splits == {"train": 80, "validation": 20}
    labels = np.concatenate([batch["label"] for batch in builder.pipeline()])
    assert labels.shape == (160, 32, 32, 32)
    assert np.unique(labels).tolist() == [0, 1, 2]


def test_the_full_size_dqn_config_feeds_whole_batches(real_data, tmp_path):
    images = sorted((real_data / "hippocampus/images").iterdir())[:5]
    (tmp_path / "images.txt").write_text("\n".join(map(str, images)))
    (tmp_path / "marks.txt").write_text("\n".join(f"{number}.txt" for number in range(5)))
    for number, image in enumerate(images):
        np.savetxt(tmp_path / f"{number}.txt", [np.divide(nibabel.load(image).shape, 3)], delimiter=",")
    lists = [f"preprocess.source.images={tmp_path}/images.txt", f"preprocess.source.landmarks={tmp_path}/marks.txt"]
    builder = feedline.DatasetBuilder(ROOT / "configs/landmark_dqn.yaml", overrides=[f"dataset={tmp_path}/out", *lists])
    builder.prepare()
    environment, replay = builder.environment(), builder.replay()
    environment.reset()
    replay.add(environment.step(np.zeros(16, int))[-1])
    assert replay.sample()["frames"].shape == (48, 5, 45, 45, 45)


def test_training_the_dqn_through_dali(real_data, tmp_path):
    keras, config = needs("keras"), "hippocampus_dqn_cpu.yaml"
    brief = [
        *overrides(config, real_data, tmp_path),
        "dqn.updates=5",
        "replay.warmup=64",
        "pipeline.backend=dali",
    ]
    needs("nvidia.dali")
    options = [*(f"--set={setting}" for setting in brief), "--repeats=2", "--out", tmp_path / "run"]
    result = python(ROOT / "scripts/train_dqn.py", ROOT / "configs" / config, *options)
    guess = re.search(r"test: median error .* 40 episodes in 20 volumes; .* median ([\d.]+) mm", result.stdout)
    assert guess, result.stderr
    assert 9 < float(guess[1]) < 15
    assert keras.saving.load_model(tmp_path / "run/model.keras").input_shape == (None, 4, 15, 15, 15)

    scan = min((real_data / "hippocampus/images").iterdir())
    options[options.index("--set=pipeline.backend=dali")] = "--set=pipeline.backend=tf"
    result = python(ROOT / "scripts/train_dqn.py", ROOT / "configs" / config, *options, "--play", scan)
    found = re.fullmatch(rf"{re.escape(str(scan))}: voxel (.*), at (.*) mm \(RAS\)\n", result.stdout)
    assert found, result.stderr
    voxel, mm = map(json.loads, found.groups())
    np.testing.assert_allclose(nibabel.affines.apply_affine(nibabel.load(scan).affine, voxel), mm, atol=0.1)


@pytest.mark.slow
def test_the_unet_script_writes_each_held_out_volume_and_its_dice(in_process, real_data, tmp_path):
    needs("monai")
    for path in (
        path for kind in ("images", "labels") for path in sorted((real_data / "hippocampus" / kind).iterdir())[:6]
    ):
        (tmp_path / "scans" / path.parent.name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / path.parent.name / path.name).symlink_to(path)
    settings = [f"dataset={tmp_path}/shards", f"preprocess.source.path={tmp_path}/scans", "pipeline.fold.count=2"]
    settings += ["pipeline.patch.size=24", "pipeline.batch.size=2"]
    command = (ROOT / "scripts/train_unet.py", ROOT / "configs/hippocampus_unet.yaml", "--steps=40")
    command += (*(f"--set={setting}" for setting in settings), "--out", tmp_path / "run")
    result = in_process(*command)
    printed = re.search(r"all folds: Dice ([\d.]+) over 6 whole volumes", result.stdout)
    assert printed, result.stderr
    dice = []
    for path in (tmp_path / "scans/labels").iterdir():
        truth, saved = nibabel.load(path), nibabel.load(tmp_path / "run/predictions" / path.name)
        np.testing.assert_allclose(saved.affine, truth.affine)
        pairs = [(truth.get_fdata() == value, saved.get_fdata() == value) for value in (1, 2)]
        dice += [1 - scipy.spatial.distance.dice(a.ravel(), b.ravel()) for a, b in pairs]
    assert float(printed[1]) == pytest.approx(np.mean(dice), abs=1e-3)
    assert np.mean(dice) > 0.05
    assert "already holds a model" in in_process(*command).stderr


def test_training_then_transcribing(real_data, tmp_path):
    needs("tensorflow")
    settings = [f"--set={setting}" for setting in overrides("spoken_digits.yaml", real_data, tmp_path)]
    model = ("--epochs=1", "--units=8", "--depth=1", "--cell=lstm", "--accumulate=2", "--out", tmp_path / "run")
    training = python(ROOT / "scripts/train_speech.py", ROOT / "configs/spoken_digits.yaml", *settings, *model)
    assert re.search(r"test: CER [\d.]+%, WER [\d.]+% on 300 examples", training.stdout), training.stderr
    audio = real_data / "spoken-digits/7_theo_0.wav"
    transcription = python(ROOT / "scripts/transcribe.py", tmp_path / "run", audio)
    assert transcription.stdout.startswith(f"{audio}\t"), transcription.stderr


SAY_BACKEND = """
import os, runpy, sys
script = sys.argv.pop(1)
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
print(sys.modules["keras"].backend.backend())
"""


def test_the_speech_script_follows_the_configs_backend_and_goes_on_from_its_checkpoint(stored, tmp_path):
    needs("torch")
    (tmp_path / "config.yaml").write_text(f"dataset: {stored()}\npipeline: {{backend: PyTorch, device: cpu}}")
    command = ("-c", SAY_BACKEND, ROOT / "scripts/train_speech.py", tmp_path / "config.yaml", "--units=4", "--depth=1")
    first = python(*command, "--epochs=1", "--out", tmp_path / "run")
    assert first.stdout.endswith("on 7 examples\ntorch\n"), first.stderr
    assert re.search(r"^device +2 ", first.stdout, re.MULTILINE)
    (tmp_path / "run/model.keras").unlink()
    assert re.findall(r"Epoch \d", python(*command, "--epochs=2", "--out", tmp_path / "run").stdout) == ["Epoch 2"]
    missing = python(*command, "--set=pipeline.device=gpu:99")
    assert (missing.returncode, missing.stderr[:30]) == (3, "error: the device is gpu:99, b")


def test_the_gpu_benchmark_runs_on_a_cpu_too():
    for module in MODULES.values():
        needs(module)
    result = python(ROOT / "scripts/benchmarks/gpu.py", "--device=cpu", "--rounds=1", "--seconds=0", "--patch=16")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^\| feedline \| plain copy \| \d", result.stdout, re.MULTILINE)) == 4
    assert len(re.findall(r"^\| feedline \| already on the device \| \d", result.stdout, re.MULTILINE)) == 4


def test_the_series_script_reports_errors_in_the_tables_units(in_process, real_data, tmp_path):
    needs("tensorflow")
    settings = [
        f"--set={setting}" for setting in (*overrides("ett.yaml", real_data, tmp_path), "pipeline.window.stride=24")
    ]
    result = in_process(
        ROOT / "scripts/train_series.py",
        ROOT / "configs/ett.yaml",
        *settings,
        "--epochs=1",
        "--units=4",
        "--out",
        tmp_path / "run",
    )
    errors = re.search(r"test: MAE ([\d.]+).*last value: MAE ([\d.]+)", result.stdout)
    assert errors, result.stderr
    oil = np.loadtxt(real_data / "series/ETTh1.csv", delimiter=",", skiprows=1, usecols=7)
    starts = range(len(oil) - 3484, len(oil) - 23, 24)
    assert float(errors[2]) == pytest.approx(
        np.mean([np.abs(oil[at : at + 24] - oil[at - 1]) for at in starts]), abs=1e-3
    )
    assert float(errors[1]) < 5
    assert Scaler(**json.loads((tmp_path / "run/scaler.json").read_text())).targets == ["OT"]


@pytest.mark.slow
def test_the_digit_classifier_recognises_a_speaker_it_never_heard(in_process, real_data, tmp_path):
    needs("tensorflow")
    config = "digit_classifier.yaml"
    settings = [f"--set={each}" for each in overrides(config, real_data, tmp_path)]
    options = ["--epochs=5", "--filters=48", f"--out={tmp_path / 'model'}"]
    result = in_process(ROOT / "scripts/train_classifier.py", ROOT / "configs" / config, *settings, *options)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"validation: accuracy \S+ \((\d+) of 200\)", result.stdout)[1]) > 100
    assert json.loads((tmp_path / "model/classes.json").read_text()) == list("0123456789")
