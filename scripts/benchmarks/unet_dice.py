"""The Dice of one U-Net on one fold, fed by feedline and by nnU-Net's own loader, for several seeds."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import feedline
from comparisons import with_nnunet
from comparisons.definitions import THIS_CHECKOUT
from tables import markdown_table

sys.path.append(str(THIS_CHECKOUT / "scripts"))
import train_unet

_LEARNING_RATE = 0.003


def nnunet_batches(folder: Path, patch: list[int], rows: int, classes: int, seed: int) -> Iterator[dict[str, Any]]:
    np.random.seed(seed)  # Its transforms use NumPy's and torch's global generators.
    for batch in with_nnunet.loader(folder, patch, rows, classes):
        yield {"image": batch["data"], "label": batch["target"][:, 0], "weight": torch.ones(rows)}


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    def builder_with(seed: int) -> feedline.DatasetBuilder:
        overrides = [f"dataset={scratch / 'shards'}", f"preprocess.source.path={arguments.hippocampus}"]
        config = THIS_CHECKOUT / "configs/hippocampus_unet.yaml"
        return feedline.DatasetBuilder(config, overrides=[*overrides, f"pipeline.seed={seed}"])

    builder = builder_with(0)
    dataset = builder.prepare()
    classes = train_unet.count_classes(dataset)
    patch = builder.config["pipeline"]["patch"]["size"]
    rows = builder.config["pipeline"]["batch"]["size"]
    train_rows = {row for batch in builder.pipeline("train") for row in batch["index"].tolist() if row >= 0}
    with_nnunet.store((dataset[row] for row in train_rows), scratch / "nnunet", patch)

    scores: dict[str, list[float]] = {"feedline": [], "nnU-Net": []}
    for seed, name in itertools.product(range(arguments.seeds), scores):
        model = train_unet.make_model((rows, 1, *patch), classes, seed)
        with builder_with(seed).pipeline("train") as pipeline, contextlib.redirect_stdout(sys.stderr):
            ours = itertools.chain.from_iterable(itertools.repeat(pipeline.as_torch()))
            batches = ours if name == "feedline" else nnunet_batches(scratch / "nnunet", patch, rows, classes, seed)
            train_unet.train(model, batches, arguments.steps, _LEARNING_RATE, None)
        volumes = train_unet.predict_volumes(model, builder.pipeline("validation"))
        dice = [train_unet.dice_by_class(predicted, example["label"], classes, None) for example, predicted in volumes]
        scores[name].append(float(np.mean(dice)))
        print(f"seed {seed}, {name}: Dice {scores[name][-1]:.4f}", file=sys.stderr, flush=True)
    table = [
        (name, ", ".join(f"{each:.3f}" for each in own), f"{np.mean(own):.3f} ± {np.std(own, ddof=1):.3f}")
        for name, own in scores.items()
    ]
    print(markdown_table(("fed by", "Dice for each seed", "mean and deviation"), table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hippocampus", type=Path, required=True, help="a folder with images/ and labels/")
    parser.add_argument("--steps", type=int, default=1000, help="for each run (default: 1000)")
    parser.add_argument("--seeds", type=int, default=4, help="runs for each loader, at least 2 (default: 4)")
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as folder:
        main(parser.parse_args(), Path(folder))
