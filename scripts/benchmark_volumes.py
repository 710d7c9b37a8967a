"""Patches against MONAI, and replay batches against cpprb, each beside memcpy, in one run."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from benchmark_turns import add_turn_options, batches_per_second, endless, memcpy, show, take_turns

import feedline
from feedline.errors import require_extra

_SHAPE = (182, 218, 182)
_PATCH, _PATCHES = 96, 4
_CROP, _TRANSITIONS = 45, 48
_CPPRB_CAPACITY = 1000


def write_volumes(folder: Path, count: int) -> list[Path]:
    """Noise, since no side's speed depends on the values."""
    folder.mkdir()
    paths = [folder / f"{number:03}.nii" for number in range(count)]
    for number, path in enumerate(paths):
        voxels = np.random.default_rng(number).integers(0, 256, _SHAPE, np.uint8)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
        path.with_suffix(".txt").write_text("90,100,80")
    return paths


def builder_for(folder: Path, dtype: str, **sections: Any) -> feedline.DatasetBuilder:
    preprocess = {"source": {"path": folder / "volumes", "landmark_space": "voxel"}, "volume": {"dtype": dtype}}
    builder = feedline.DatasetBuilder({"dataset": folder / dtype, "preprocess": preprocess, **sections})
    builder.prepare()
    return builder


def best_monai(volumes: list[Any], seconds: float, *, warp: bool, stripped: bool) -> Iterator[Any]:
    from benchmark_monai import tunings

    tried = []
    for name, start in tunings(volumes, _PATCH, _PATCHES, warp=warp, stripped=stripped):
        tried.append((batches_per_second(start(), seconds), name, start))
        print(f"MONAI, {name}: {tried[-1][0] * _PATCHES:,.0f}", file=sys.stderr)
    _, name, start = max(tried, key=lambda entry: entry[0])
    print(f"best tuning of MONAI{', stripped' * stripped}{', warp' * warp}: {name}")
    return start()


def compare_patches(folder: Path, paths: list[Path], arguments: argparse.Namespace) -> None:
    from benchmark_monai import cache

    def patches(**settings: Any) -> Iterator[Any]:
        pipeline = {"batch": {"size": _PATCHES}, "patch": {"size": _PATCH, "per_volume": 100}, **settings}
        return endless(builder_for(folder, "float32", pipeline=pipeline).pipeline(world_size=1))

    volumes = cache(paths)
    plain = {
        "memcpy": memcpy(_PATCHES * _PATCH**3 * 4, len(paths) * int(np.prod(_SHAPE)) * 4),
        "feedline": patches(),
        "feedline, one thread": patches(threads=1),
        "feedline, flips, turns, scale and noise": patches(
            augment=["flip", "quarter_turn", "intensity_scale", "gaussian_noise"]
        ),
        "MONAI": best_monai(volumes, arguments.seconds, warp=False, stripped=False),
        "MONAI, stripped": best_monai(volumes, arguments.seconds, warp=False, stripped=True),
    }
    rates = take_turns(plain, arguments)
    warped = {
        "feedline, warp": patches(augment=[{"affine": {"degrees": 15, "scale": "10%"}}]),
        "MONAI, stripped, warp": best_monai(volumes, arguments.seconds, warp=True, stripped=True),
    }
    rates |= take_turns(warped, arguments)
    pairs = [("feedline", other) for other in ("MONAI", "MONAI, stripped", "memcpy")]
    pairs.append(("feedline, warp", "MONAI, stripped, warp"))
    show("patches a second", {name: np.multiply(each, _PATCHES) for name, each in rates.items()}, pairs)


def filled_replay(folder: Path, scale: tuple[int, int], threads: int | None, steps: int) -> feedline.Replay:
    """Agents walk at random, and never go finer."""
    environment = {"agents": 64, "scales": [scale], "max_steps": 100, "oscillation": {"visits": 100, "window": 200}}
    builder = builder_for(folder, "uint8", environment=environment, pipeline={"threads": threads})
    replay = builder.replay(world_size=1)
    # The steps are the same whatever the agents see, and a crop of one voxel makes them quick.
    agents = builder_for(folder, "uint8", environment=environment | {"crop": 1}).environment(world_size=1)
    agents.reset()
    for actions in np.random.default_rng(0).integers(0, 6, (steps, 64)):
        replay.add(agents.step(actions)[-1])
    return replay


def cpprb_batches(frames: Any, capacity: int) -> Iterator[Any]:
    """Its quickest form: each transition's five frames side by side, with none shared."""
    import cpprb

    columns = {"frames": {"shape": frames.shape[1:], "dtype": np.uint8}, "action": {}, "reward": {}, "discount": {}}
    buffer = cpprb.ReplayBuffer(capacity, columns)
    for number in range(capacity):
        buffer.add(frames=frames[number % len(frames)], action=0, reward=0, discount=0.9)
    return iter(lambda: buffer.sample(_TRANSITIONS), None)


def compare_replays(folder: Path, arguments: argparse.Namespace) -> None:
    replays = {
        f"stride {scale[0]}{', one thread' if threads else ''}": filled_replay(folder, scale, threads, 1000)
        for scale in ((1, 1), (3, 9))
        for threads in (None, 1)
    }
    frames = replays["stride 1"].sample()["frames"]
    sides = {
        "memcpy": memcpy(frames.nbytes, _CPPRB_CAPACITY * frames[0].nbytes),
        **{name: iter(replay.sample, None) for name, replay in replays.items()},
        "cpprb": cpprb_batches(frames, _CPPRB_CAPACITY),
    }
    times = {name: np.divide(1000, each) for name, each in take_turns(sides, arguments).items()}
    show(f"ms a replay batch of {frames.nbytes / 1e6:.1f} MB", times, [(name, "memcpy") for name in list(sides)[1:]], 2)
    for prioritized in (False, True):
        builder = builder_for(folder, "uint8", replay={"prioritized": prioritized})
        size = builder.replay(world_size=1).nbytes / builder.config["replay"]["capacity"]
        print(f"bytes a transition, {'prioritised' if prioritized else 'uniform'}: {size:.1f}")
    print(f"bytes a transition, cpprb as timed: {frames[0].nbytes:,}; with frames shared, at least {_CROP**3:,}")


def main(arguments: argparse.Namespace, folder: Path) -> None:
    for module in ("monai", "cpprb"):
        require_extra("benchmarks", module, "this benchmark")
    paths = write_volumes(folder / "volumes", arguments.volumes)
    compare_patches(folder, paths, arguments)
    compare_replays(folder, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=40, help="of 182 by 218 by 182 voxels (default: 40)")
    add_turn_options(parser)
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        main(parser.parse_args(), Path(scratch))
