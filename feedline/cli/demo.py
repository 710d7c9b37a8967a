"""`feedline demo`"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from feedline.errors import ConfigError, SetupError, require_extra
from feedline.wording import printable

_CONFIG = """\
dataset: shards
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


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the corpus, config and shards in this new folder.")] = None,
) -> None:
    """Make a small corpus, preprocess it, train for a few seconds and show the queue report."""
    require_extra("tensorflow", "tensorflow", "the demo")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if out is None:
        with tempfile.TemporaryDirectory(prefix="feedline-demo-") as folder:
            _run(Path(folder))
        print("\nTo keep the corpus and config to experiment with: feedline demo --out FOLDER")
        return
    try:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise ConfigError(f"{out} is not an empty folder; give --out a new one")
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot create {out}: {error.strerror}. Give --out another folder.") from None
    _run(out)
    print(printable(f"\nThe config is {out / 'demo.yaml'}. Try `feedline inspect` and `feedline bench` on it."))


def _run(folder: Path) -> None:
    from feedline.builder import DatasetBuilder
    from feedline.cli.demo_corpus import write_corpus
    from feedline.cli.preprocess import preprocess

    print("1. A corpus of hummed words, as FLAC, preprocessed into shards\n", flush=True)
    write_corpus(folder / "corpus")
    config = folder / "demo.yaml"
    config.write_text(_CONFIG)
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
