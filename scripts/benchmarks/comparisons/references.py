"""Reference points with no pipeline around them: a plain memory copy, and FLAC decoding alone."""

import itertools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from comparisons.definitions import Variants
from comparisons.inputs import CROP, FRAMES, FRAMES_PER_SECOND, MELS, PATCH, PATCHES, TRANSITIONS, VOLUME_SHAPE, Inputs
from comparisons.outputs import Job

_BUFFERS = 4
REPLAY_CAPACITY = 1000


def copy_speech(inputs: Inputs) -> Variants:
    bucket_ids = inputs.bucket_ids()
    lengths = inputs.lengths()
    batches = []
    for number, (rows, frames) in enumerate(inputs.buckets()):
        own = lengths[bucket_ids == number]
        batches += [(rows * frames * MELS * 2, own[first : first + rows]) for first in range(0, len(own), rows)]
    copies = _copies([size for size, _ in batches], 1)
    return {"": lambda: ({"feature_lengths": own} for _, (_, own) in zip(copies, itertools.cycle(batches)))}


def copy_patches(inputs: Inputs, threads: int = 1) -> Variants:
    size = PATCHES * PATCH**3 * 4
    sizes = [size] * (inputs.volume_count * math.prod(VOLUME_SHAPE) * 4 // size + 1)
    return {"": lambda: ({"image": copy.reshape(PATCHES, -1)} for copy in _copies(sizes, threads))}


def copy_frames(inputs: Inputs) -> Variants:
    return {"": lambda: _copies([TRANSITIONS * FRAMES * CROP**3] * (REPLAY_CAPACITY // TRANSITIONS), 1)}


def decode(inputs: Inputs, library: str) -> Variants:
    import miniaudio
    import soundfile

    paths = sorted(inputs.corpus().glob("*.flac"))
    seconds = inputs.lengths().sum() / FRAMES_PER_SECOND

    def job() -> Job:
        for path in map(os.fspath, paths):
            soundfile.read(path, dtype="int16") if library == "libsndfile" else miniaudio.flac_read_file_s16(path)
        return Job(seconds)

    return {"": lambda: iter(job, None)}


def _copies(sizes: list[int], threads: int) -> Iterator[Any]:
    """From one array as large as the data, into as many buffers as a queue has."""
    sources = np.split(np.ones(sum(sizes), np.uint8), np.cumsum(sizes)[:-1])
    with ThreadPoolExecutor(threads) as pool:
        for source, buffer in zip(itertools.cycle(sources), itertools.cycle(np.ones((_BUFFERS, max(sizes)), np.uint8))):
            target = buffer[: len(source)]
            if threads == 1:
                np.copyto(target, source)
            else:
                list(pool.map(np.copyto, np.split(target, threads), np.split(source, threads)))
            yield target
