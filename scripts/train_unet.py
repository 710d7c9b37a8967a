"""Train a MONAI U-Net on each fold of a feedline config, and report its Dice on whole held-out volumes."""

import argparse
import itertools
import json
import time
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from training_options import add_config_options, make_folder, positive

import feedline
from feedline.errors import require_extra

_WIDTHS = (16, 32, 64, 128)
_STRIDES = (2, 2, 2)
# The sides of a patch must be multiples of this, since the network halves them at each stride.
_MULTIPLE = 8
_REPORT_EVERY = 100


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_config_options(parser)
    parser.add_argument("--folds", nargs="+", type=int, metavar="FOLD", help="counted from 0; without this, all")
    parser.add_argument("--steps", type=positive, default=1000, help="training steps for each fold")
    parser.add_argument("--learning-rate", type=float, default=0.003, help="Adam's first; it falls to 0")
    parser.add_argument("--seed", type=int, default=0, help="for the weights; the data has pipeline.seed")
    parser.add_argument("--out", type=Path, help="a folder for the weights, the predicted NIfTI files and the Dice")
    return parser.parse_args()


def make_model(image_shape: tuple[int, ...], classes: int, seed: int) -> Any:
    """`image_shape` is that of a batch, with its channels first."""
    import torch
    from monai.networks.nets import UNet

    if any(side % _MULTIPLE for side in image_shape[2:]):
        raise feedline.ConfigError(
            f"this U-Net cannot take patches of {list(image_shape[2:])}. "
            f"Give `pipeline.patch.size` multiples of {_MULTIPLE}."
        )
    torch.manual_seed(seed)
    return UNet(len(image_shape) - 2, image_shape[1], classes, _WIDTHS, _STRIDES, num_res_units=2)


def dice_and_cross_entropy(logits: Any, label: Any, counted: Any) -> Any:
    """nnU-Net's loss, over the voxels that are `counted`: neither ignored nor in a filler row."""
    from torch.nn import functional

    label = label.long() * counted
    cross_entropy = (functional.cross_entropy(logits, label, reduction="none") * counted).sum() / counted.sum().clip(1)
    truth = functional.one_hot(label, logits.shape[1])[..., 1:].flatten(0, -2)
    predicted = (logits.softmax(1).movedim(1, -1) * counted[..., None])[..., 1:].flatten(0, -2)
    dice = (2 * (predicted * truth).sum(0) + 1e-5) / (predicted.sum(0) + truth.sum(0) + 1e-5)
    return cross_entropy + 1 - dice.mean()


def train(model: Any, batches: Iterable[Any], steps: int, learning_rate: float, ignore_label: int | None) -> None:
    import torch

    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, power=0.9)
    started = time.monotonic()
    model.train()
    for step, batch in enumerate(itertools.islice(batches, steps), start=1):
        label = batch["label"]
        counted = (batch["weight"] > 0).reshape(-1, *[1] * (label.ndim - 1)).expand_as(label)
        counted = counted if ignore_label is None else counted & (label != ignore_label)
        loss = dice_and_cross_entropy(model(batch["image"].float()), label, counted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % _REPORT_EVERY == 0 or step == steps:
            print(f"step {step:,}, {time.monotonic() - started:.0f} s: loss {loss.item():.3f}", flush=True)


def predict_volumes(model: Any, pipeline: feedline.Pipeline) -> Iterator[tuple[dict[str, Any], NDArray[Any]]]:
    """Each example of the pipeline's split, with its predicted label map."""
    import torch

    device = next(model.parameters()).device
    model.eval()

    def predict(batch: Any) -> Any:
        with torch.no_grad():
            return model(torch.from_numpy(batch["image"]).to(device).float())

    for example, scores in feedline.volume.stitch(pipeline, predict):
        yield example, scores.argmax(-1)


def dice_by_class(predicted: NDArray[Any], label: NDArray[Any], classes: int, ignore_label: int | None) -> list[float]:
    """NaN for a class that is in neither, as in nnU-Net's evaluation."""
    counted = label != ignore_label
    pairs = [((predicted == value) & counted, (label == value) & counted) for value in range(1, classes)]
    return [2 * (a & b).sum() / (a.sum() + b.sum()) if a.any() or b.any() else np.nan for a, b in pairs]


def count_classes(dataset: feedline.Dataset) -> int:
    """With the background, and without the ignore label."""
    values = set[int]()
    for example in dataset:
        if "label" in example:
            values.update(set(np.unique(example["label"]).tolist()) - {example.get("ignore_label")})
    if not values or max(values) < 1 or min(values) < 0:
        raise feedline.ConfigError(
            "a U-Net needs label maps whose classes count from 1. "
            "Check `preprocess.source.labels`, or renumber them with `preprocess.volume.label_map`."
        )
    return max(values) + 1


def run_fold(builder: feedline.DatasetBuilder, classes: int, arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Returns the Dice of each class in each held-out volume."""
    import monai.networks  # noqa: F401  (now, or the meters would count its import as a step)
    import torch

    ignore_label = builder.prepare()[0].get("ignore_label")
    with builder.pipeline("train", world_size=1) as pipeline:  # One process trains on everything.
        epochs = pipeline.as_torch(builder.config["pipeline"]["device"] or "auto")
        batches = itertools.chain.from_iterable(itertools.repeat(epochs))
        first = next(batches)
        model = make_model(tuple(first["image"].shape), classes, arguments.seed).to(first["image"].device)
        train(model, itertools.chain([first], batches), arguments.steps, arguments.learning_rate, ignore_label)
        print(f"\n{pipeline.stats()}\n")
    if arguments.out:
        torch.save(model.state_dict(), arguments.out / f"fold-{builder.config['pipeline']['fold']['index']}.pt")
    dice = {}
    with builder.pipeline("validation", world_size=1) as pipeline:
        for example, predicted in predict_volumes(model, pipeline):
            dice[example["id"]] = dice_by_class(predicted, example["label"], classes, ignore_label)
            if arguments.out:
                feedline.volume.save(example, predicted, arguments.out / "predictions" / file_name(example["id"]))
    return dice


def file_name(example_id: str) -> str:
    """An id may have slashes, and a table may give any."""
    return urllib.parse.quote(example_id, safe="") + ".nii.gz"


def describe(dice: dict[str, list[float]]) -> str:
    means = np.ma.masked_invalid(list(dice.values())).mean(axis=0).filled(np.nan)
    by_class = ", ".join(f"class {value} {mean:.3f}" for value, mean in enumerate(means, start=1))
    return f"Dice {np.nanmean(means):.3f} over {len(dice):,} whole volumes ({by_class})"


def main(arguments: argparse.Namespace) -> None:
    require_extra("monai", "monai", "this script")
    config = feedline.DatasetBuilder(arguments.config, overrides=arguments.set).config
    count = (config["pipeline"]["fold"] or {"count": 5})["count"]
    builders = {
        fold: feedline.DatasetBuilder(
            arguments.config,
            overrides=[
                *arguments.set,
                "pipeline.channels=first",
                f"pipeline.fold.index={fold}",
                f"pipeline.fold.count={count}",
            ],
        )
        for fold in arguments.folds or range(count)
    }
    if arguments.out:
        make_folder(arguments.out, *(f"fold-{fold}.pt" for fold in builders))
    classes = count_classes(next(iter(builders.values())).prepare())
    dice: dict[str, list[float]] = {}
    for fold, builder in builders.items():
        own = run_fold(builder, classes, arguments)
        print(f"fold {fold}: {describe(own)}\n", flush=True)
        dice |= own
        if arguments.out:
            listed = {name: [None if np.isnan(each) else each for each in scores] for name, scores in own.items()}
            (arguments.out / f"dice-{fold}.json").write_text(json.dumps(listed, indent=1))
    if len(builders) > 1:
        print(f"all folds: {describe(dice)}")


if __name__ == "__main__":
    with feedline.plain_errors():
        main(parse_arguments())
