"""Train the Conv3D DQN on a feedline config, and report its error in mm on every split but train.

With --play it trains nothing, and says where the network in --out finds the landmark in new scans.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from training_options import add_config_options, make_folder, positive, start_keras

import feedline

_EPISODES_FOR_THE_MEAN = 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_config_options(parser)
    parser.add_argument("--repeats", type=positive, default=5, help="episodes in each held-out volume or new scan")
    parser.add_argument("--report-every", type=positive, default=500, help="updates between lines of progress")
    parser.add_argument("--seed", type=int, default=0, help="for weights and exploration; the data has pipeline.seed")
    parser.add_argument("--out", type=Path, help="a folder for the Q-network and the replay")
    parser.add_argument("--play", nargs="+", type=Path, metavar="SCAN", help="files or folders, which need no labels")
    arguments = parser.parse_args()
    if arguments.play and not arguments.out:
        parser.error("--play needs --out, the folder of the trained network")
    return arguments


def episode_starts(builder: feedline.DatasetBuilder, split: str, count: int) -> dict[str, NDArray[Any]]:
    """The facts of a split's first episodes, from an environment with an agent for each and nothing to look at."""
    blind = {"agents": count, "crop": 1, "history": 1}
    config = builder.config | {"environment": builder.config["environment"] | blind}
    return feedline.DatasetBuilder(config).environment(split, world_size=1).reset()[1]


def guessing_errors(builder: feedline.DatasetBuilder, split: str, episodes: int) -> NDArray[np.float64]:
    """Of always answering with the landmark's mean place in the field during training, in the same episodes."""
    train = episode_starts(builder, "train", _EPISODES_FOR_THE_MEAN)
    held_out = episode_starts(builder, split, episodes)
    misses = (train["target"] + train["shift"]).mean(axis=0) - held_out["shift"] - held_out["target"]
    dataset = feedline.Dataset.open(builder.config["dataset"])
    to_mm = {row: dataset[row]["affine"][:3, :3] for row in set(held_out["index"])}
    return np.array([np.linalg.norm(to_mm[row] @ miss) for row, miss in zip(held_out["index"], misses, strict=True)])


def train(builder: feedline.DatasetBuilder, replay: feedline.Replay, arguments: argparse.Namespace) -> Any:
    import keras

    from feedline.models import DQN, train_dqn

    environment = builder.environment("train", world_size=1)
    settings = builder.config["dqn"]
    keras.utils.set_random_seed(arguments.seed)
    model = DQN(builder.config)
    schedule = keras.optimizers.schedules.CosineDecay(settings["learning_rate"], settings["updates"], alpha=0.05)
    model.compile(keras.optimizers.Adam(schedule))
    started = time.monotonic()
    with replay:
        for progress in train_dqn(model, environment, replay, report_every=arguments.report_every, seed=arguments.seed):
            print(
                f"update {progress.updates:,}, {time.monotonic() - started:.0f} s: epsilon {progress.epsilon:.2f}, "
                f"loss {progress.loss:.3f}, {progress.episodes} episodes ended at a median {progress.final_mm:.1f} mm",
                flush=True,
            )
    print(f"\n{replay.stats()}\n\nThe replay holds {len(replay):,} transitions in {replay.nbytes / 1e6:.1f} MB.")
    return model


def report_errors(model: Any, builder: feedline.DatasetBuilder, held_out: list[str], repeats: int) -> None:
    from feedline.models import final_errors

    if not held_out:
        print("No split is held out, so there is no error to report. Add `preprocess.splits: {test: 20%}`.")
    for split in held_out:
        try:
            agents = builder.environment(split, world_size=1)
        except feedline.ConfigError as error:  # Such as a challenge's test set, which has no landmarks.
            print(f"{split}: not scored. {error}")
            continue
        errors = final_errors(model.network.predict_on_batch, agents, repeats=repeats)
        guesses = guessing_errors(builder, split, len(errors))
        print(
            f"{split}: median error {np.median(errors):.2f} mm, mean {errors.mean():.2f}, worst {errors.max():.2f}, "
            f"over {len(errors):,} episodes in {agents.num_volumes:,} volumes; "
            f"guessing the mean position: median {np.median(guesses):.2f} mm"
        )


def play(builder: feedline.DatasetBuilder, arguments: argparse.Namespace) -> None:
    path = arguments.out / "model.keras"
    if not path.is_file():
        raise feedline.ConfigError(f"{path} does not exist; train with this --out first, without --play")
    # Each alone, since files in different folders may have one name.
    sources = {scan: builder.for_scans(scan) for scan in arguments.play}
    with builder.replay(world_size=1) as replay, start_keras(builder, replay):
        import keras

        from feedline.models import find_landmarks

        network = keras.saving.load_model(path)
        for scan, source in sources.items():
            environment = source.environment("test", world_size=1, play=True)
            for name, voxel, mm in find_landmarks(network.predict_on_batch, environment, repeats=arguments.repeats):
                where = scan if scan.is_file() else scan / name
                print(f"{where}: voxel {voxel.round(1).tolist()}, at {mm.round(2).tolist()} mm (RAS)")


def main(arguments: argparse.Namespace) -> None:
    builder = feedline.DatasetBuilder(arguments.config, overrides=arguments.set)
    dataset = builder.prepare()
    # Many processors have oneDNN off by default. It speeds up an unpadded Conv3D, but can slow down a padded one.
    if builder.config["dqn"]["padding"] == "valid":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if arguments.play:
        play(builder, arguments)
        return

    replay = builder.replay(world_size=1)  # One process trains on everything, whatever launched it.
    if arguments.out:
        make_folder(arguments.out)
        replay.record(arguments.out)
    with start_keras(builder, replay):
        model = train(builder, replay, arguments)
        if arguments.out:
            model.network.save(arguments.out / "model.keras")
            replay.save(arguments.out / "replay.npz")
        report_errors(model, builder, [split for split in dataset.splits if split != "train"], arguments.repeats)


if __name__ == "__main__":
    with feedline.plain_errors():
        main(parse_arguments())
