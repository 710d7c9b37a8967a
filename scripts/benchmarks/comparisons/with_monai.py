"""MONAI, with the settings that its fast-training guide advises."""

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import data, transforms

from comparisons.definitions import Variants
from comparisons.inputs import PATCH, PATCHES, PERCENTILES, Inputs
from comparisons.outputs import Job

# With the number of torch's threads. Worker processes always have one.
_LOADERS = {
    "DataLoader, 1 thread": (data.DataLoader, 1),
    "DataLoader, 2 threads": (data.DataLoader, 2),
    "DataLoader, 2 workers": (functools.partial(data.DataLoader, num_workers=2), 1),
    "ThreadDataLoader, 1 thread": (data.ThreadDataLoader, 1),
    "ThreadDataLoader, 2 threads": (data.ThreadDataLoader, 2),
    "2 thread workers": (functools.partial(data.ThreadDataLoader, num_workers=2, use_thread_workers=True), 1),
}


def patches(inputs: Inputs, warp: bool = False, stripped: bool = False) -> Variants:
    """`stripped` turns off two of MONAI's defaults: tracking metadata, and copying a volume out of the cache."""
    data.set_track_meta(not stripped)
    load = transforms.LoadImaged("image", ensure_channel_first=True, dtype=torch.float32)
    chain = transforms.Compose([load, transforms.Lambdad("image", lambda image: image.contiguous())])
    volumes = [chain({"image": path}) for path in inputs.volume_files()]
    crop = transforms.RandSpatialCropd("image", PATCH)
    steps: dict[str, tuple[list[Any], int]] = {
        "a crop a volume": ([crop], PATCHES),
        "four crops a volume": ([transforms.RandSpatialCropSamplesd("image", PATCH, PATCHES)], 1),
    }
    if warp:
        limits = {"rotate_range": [math.radians(15)] * 3, "scale_range": [0.1] * 3}
        affine = transforms.RandAffined("image", (PATCH,) * 3, 1, padding_mode="zeros", cache_grid=True, **limits)
        steps = {"warp from the volume": ([affine], PATCHES), "crop, then warp": ([crop, affine], PATCHES)}

    def start(chain: list[Any], rows: int, loader: Any, threads: int) -> Any:
        torch.set_num_threads(threads)
        dataset = data.CacheDataset(volumes, transforms.Compose(chain), copy_cache=not stripped, progress=False)
        # One long epoch, so that workers start only once.
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**7)
        return loader(dataset, batch_size=rows, sampler=sampler)

    return {
        f"{step}, {loader}": functools.partial(start, *steps[step], *_LOADERS[loader])
        for step, loader in itertools.product(steps, _LOADERS)
    }


def resampled(inputs: Inputs) -> Variants:
    """Fills a `PersistentDataset`, which is its form of shards. It resamples in float32, not its default of float64."""
    files = [{"image": path} for path in inputs.scan_files()]

    def job(lazy: bool, workers: int, threads: int, out: Path) -> Job:
        torch.set_num_threads(threads)
        steps = [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS"),
            transforms.Spacingd("image", (1, 1, 1), dtype=np.float32),
            transforms.ScaleIntensityRangePercentilesd("image", *PERCENTILES, 0, 255, clip=True),
            transforms.CastToTyped("image", torch.uint8),
        ]
        dataset = data.PersistentDataset(files, transforms.Compose(steps, lazy=lazy), out)
        count = sum(data.DataLoader(dataset, num_workers=workers, collate_fn=len))
        return Job(count, lambda: len(list(out.iterdir())), lambda: dataset[0]["image"][0])

    ways = {"2 threads": (False, 0, 2), "2 workers": (False, 2, 1), "lazy, 2 workers": (True, 2, 1)}
    return {name: functools.partial(inputs.jobs, functools.partial(job, *way)) for name, way in ways.items()}
