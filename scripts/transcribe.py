"""Transcribe audio files with a model that `train_speech.py --out` saved. It needs no dataset."""

import argparse
import json
from pathlib import Path

import numpy as np

import feedline
from feedline.speech import LogMel, Vocabulary


def main(folder: Path, files: list[Path]) -> None:
    for name in ("model.keras", "frontend.json"):
        if not (folder / name).is_file():
            raise feedline.ConfigError(f"{folder} has no {name}; give the --out folder of scripts/train_speech.py")
    frontend = json.loads((folder / "frontend.json").read_text())
    log_mel = LogMel(**frontend["features"])
    vocabulary = Vocabulary(**frontend["vocabulary"])

    from feedline.models import greedy_decode  # First, since it registers the model's class.

    import keras  # isort: skip

    model = keras.saving.load_model(folder / "model.keras", compile=False)
    for path in files:
        features = log_mel(path)
        output = model.predict_on_batch({"features": features[None], "feature_lengths": np.array([len(features)])})
        print(path, *greedy_decode(output["logits"], output["lengths"], vocabulary), sep="\t")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that train_speech.py --out wrote")
    parser.add_argument("audio", type=Path, nargs="+", help="audio files")
    arguments = parser.parse_args()
    with feedline.plain_errors():
        main(arguments.model, arguments.audio)
