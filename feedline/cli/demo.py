"""`feedline demo`"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from feedline.errors import ConfigError, SetupError, require_extra
from feedline.wording import printable

_SPEECH_CONFIG = """\
dataset: speech-shards
preprocess:
  source: {path: corpus}
  speech: {mels: 40}
  splits: {validation: 10%, by: speaker}
pipeline:
  batch: {size: 16, buckets: 3}
  normalize: corpus
  ctc_stride: 3
"""
_EPOCHS = 6
_VOLUME_CONFIG = """\
dataset: volume-shards
preprocess:
  source: {path: scans, landmark_space: voxel}
  volume: {orientation: RAS, spacing: 1, intensity: {percentiles: [0, 100]}, dtype: uint8}
  splits: {validation: 20%}
environment: {agents: 32, crop: 7, history: 2, scales: [[2, 3], [1, 1]], max_steps: 30}
replay: {capacity: 10000, batch_size: 32, warmup: 500, steps_per_update: 16}
dqn: {filters: [8], kernels: [3], padding: valid, dense: [32], target_every: 100, updates: 600, learning_rate: 0.003}
"""


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the data, configs and shards in this new folder.")] = None,
) -> None:
    """Make toy speech and volumes, preprocess them, train on each for a few seconds and show the queue reports."""
    require_extra("tensorflow", "tensorflow", "the demo")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Conv3D's gradient is very slow on a CPU without it.
    if out is None:
        with tempfile.TemporaryDirectory(prefix="feedline-demo-") as folder:
            _run(Path(folder))
        print("\nTo keep the data and configs to experiment with: feedline demo --out FOLDER")
        return
    try:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise ConfigError(f"{out} is not an empty folder; give --out a new one")
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot create {out}: {error.strerror}. Give --out another folder.") from None
    _run(out)
    print(printable(f"\nTry `feedline inspect` and `feedline bench` on speech.yaml and volumes.yaml in {out}."))


def _run(folder: Path) -> None:
    _run_speech(folder)
    _run_volumes(folder)


def _run_speech(folder: Path) -> None:
    from feedline.builder import DatasetBuilder
    from feedline.cli.demo_corpus import write_corpus
    from feedline.cli.preprocess import preprocess

    print("1. A corpus of hummed words, as FLAC, preprocessed into shards\n", flush=True)
    write_corpus(folder / "corpus")
    config = folder / "speech.yaml"
    config.write_text(_SPEECH_CONFIG)
    preprocess(config)

    print("\n2. A small CTC RNN, trained through tf.data\n", flush=True)
    import keras

    from feedline.models import SpeechRNN, score

    builder = DatasetBuilder(config)
    dataset, vocabulary = builder.prepare(), builder.vocabulary()
    keras.utils.set_random_seed(0)
    model = SpeechRNN(len(vocabulary), units=48, depth=1, stride=builder.config["pipeline"]["ctc_stride"])
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=5))
    with builder.pipeline("train") as train, builder.pipeline("validation") as validation:
        model.fit(train.as_tf(), epochs=_EPOCHS, shuffle=False, verbose=2)
        rates = score(model, validation, dataset, vocabulary)
    print(f"\nOn a speaker it never heard: CER {rates.cer:.1%}, WER {rates.wer:.1%}")
    print(f"\n3. The queue report\n\n{train.stats()}")


def _run_volumes(folder: Path) -> None:
    import keras
    import numpy as np

    from feedline.builder import DatasetBuilder
    from feedline.cli.demo_volumes import write_scans
    from feedline.cli.preprocess import preprocess
    from feedline.models import DQN, final_errors, train_dqn

    print("\n4. Toy scans with a landmark each, as NIfTI, preprocessed into shards\n", flush=True)
    write_scans(folder / "scans")
    config = folder / "volumes.yaml"
    config.write_text(_VOLUME_CONFIG)
    preprocess(config)

    print("\n5. A small Conv3D DQN, fed by a replay of coordinates\n", flush=True)
    builder = DatasetBuilder(config)
    model = DQN(builder.config)
    model.compile(keras.optimizers.Adam(model.settings.learning_rate))
    with builder.replay(world_size=1) as replay:
        for progress in train_dqn(model, builder.environment("train", world_size=1), replay, report_every=200):
            print(f"update {progress.updates}: episodes end {progress.final_mm:.1f} mm from the landmark", flush=True)
    errors = final_errors(model.network.predict_on_batch, builder.environment("validation", world_size=1))
    print(f"\nIn scans it never saw: a median error of {np.median(errors):.1f} mm")
    print(f"\n6. The replay's queue report\n\n{replay.stats()}")
