"""The MONAI side of the volume benchmark: cached loaders, in the tunings that its fast-training guide advises."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from monai import data, transforms

Loader = Callable[[], Iterator[Any]]


def cache(paths: list[Path]) -> list[Any]:
    """Decoded once, for all tunings."""
    load = transforms.LoadImaged("image", ensure_channel_first=True, dtype=torch.float32)
    return [{"image": load({"image": path})["image"].contiguous()} for path in paths]


def tunings(volumes: list[Any], size: int, batch: int, *, warp: bool, stripped: bool) -> Iterator[tuple[str, Loader]]:
    """`stripped` turns off two of MONAI's defaults: tracking metadata, and copying a volume out of the cache."""
    volumes = [{"image": volume["image"].as_tensor()} for volume in volumes] if stripped else volumes
    crop = transforms.RandSpatialCropd("image", size)
    steps: dict[str, tuple[list[Any], int]] = {
        "a crop a volume": ([crop], batch),
        "a batch of crops a volume": ([transforms.RandSpatialCropSamplesd("image", size, batch)], 1),
    }
    if warp:
        limits = {"rotate_range": [math.radians(15)] * 3, "scale_range": [0.1] * 3}
        affine = transforms.RandAffined("image", (size,) * 3, 1, padding_mode="zeros", cache_grid=True, **limits)
        steps = {"warp from the volume": ([affine], batch), "crop, then warp": ([crop, affine], batch)}
    loaders = {
        "DataLoader": data.DataLoader,
        "DataLoader, 2 workers": functools.partial(data.DataLoader, num_workers=2),
        "ThreadDataLoader": data.ThreadDataLoader,
        "ThreadDataLoader, 2 thread workers": functools.partial(
            data.ThreadDataLoader, num_workers=2, use_thread_workers=True
        ),
    }
    for (step, (chain, rows)), (kind, loader), threads in itertools.product(steps.items(), loaders.items(), (1, 2)):
        if threads == 1 or "DataLoader, 2 workers" not in kind:  # Worker processes always have one.
            dataset = data.CacheDataset(volumes, transforms.Compose(chain), copy_cache=not stripped, progress=False)
            # One long epoch, so that workers start only once.
            sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**7)
            made = loader(dataset, batch_size=rows, sampler=sampler)
            shape = (batch, 1, size, size, size)
            yield (
                f"{step}, {kind}, {threads} torch threads",
                functools.partial(_batches, made, threads, stripped, shape),
            )


def _batches(loader: Any, threads: int, stripped: bool, shape: tuple[int, ...]) -> Iterator[Any]:
    def apply_settings() -> None:  # They are global, and another side has had its turn.
        torch.set_num_threads(threads)
        data.set_track_meta(not stripped)

    apply_settings()
    for batch in loader:
        if batch["image"].shape != shape:
            raise RuntimeError(f"MONAI delivered {batch['image'].shape} instead of {shape}")
        yield batch
        apply_settings()
