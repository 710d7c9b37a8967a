"""The compiled steps of a speech batch. Rows of `out` are flat: [rows, frames * mels] or [rows, samples]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.floats import load, store
from feedline.compiled.memory import array_at
from feedline.plan.order import AUGMENT, below, epoch_key, mix
from feedline.store.files import ShardFiles
from feedline.store.gather import zero
from feedline.store.index import Places, Ragged
from feedline.store.native import ALL_READ, mapped_address, no_leases, read_into, release

Rows = NDArray[np.int64]
Floats = NDArray[np.float32]


@kernel(release_gil=True)
def gather_converted(
    files: ShardFiles, places: Places, rows: Rows, like: NDArray[Any], mean: Floats, scale: Floats, out: NDArray[Any]
) -> int:
    """The same with conversion and normalisation, for values stored in the dtype of `like`."""
    # Small enough to stay in the cache between the read and the conversion, and a whole number of frames.
    piece = max(len(mean), 1) * max(32768 // max(len(mean), 1), 1)
    scratch = np.empty(piece, like.dtype)
    leases, failed = no_leases(files), ALL_READ
    for slot, row in enumerate(rows):
        count = min(places.size[row] // like.itemsize, out.shape[1]) if row >= 0 else 0
        for start in range(0, count, piece):
            values = scratch[: count - start]
            shard, offset = places.shard[row], places.offset[row] + start * like.itemsize
            address = mapped_address(files, leases, shard, offset, values.nbytes)
            if address:
                values = array_at(address, len(values), values)
            elif not read_into(values, files, shard, offset):
                failed = shard
            _convert(values, mean, scale, out[slot, start : start + len(values)])
        zero(out[slot, count:])
    release(leases)
    return failed


@kernel(release_gil=True)
def place(values: NDArray[Any], mean: Floats, scale: Floats, target: NDArray[Any]) -> None:
    """Convert one example into its row and zero the rest. An empty `mean` means no normalisation."""
    values = values[: len(target)]
    _convert(values, mean, scale, target)
    zero(target[len(values) :])


@kernel()
def _convert(values: NDArray[Any], mean: Floats, scale: Floats, target: NDArray[Any]) -> None:
    if len(mean) == 0:
        for position in range(len(values)):
            store(target, position, load(values, position))
        return
    for start in range(0, len(values), len(mean)):
        source, part = values[start : start + len(mean)], target[start:]
        for position in range(len(source)):
            store(part, position, (load(source, position) - mean[position]) * scale[position])


@kernel()
def gather_tokens(tokens: Ragged, rows: Rows, width: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    out, lengths = np.zeros((len(rows), width), np.int32), np.zeros(len(rows), np.int32)
    for slot, row in enumerate(rows):
        if row >= 0:
            source, target = tokens.values[tokens.bounds[row] : tokens.bounds[row + 1]], out[slot]
            lengths[slot] = len(source)
            for position in range(len(source)):
                target[position] = source[position]
    return out, lengths


@kernel(release_gil=True)
def spec_augment(
    features: NDArray[Any],
    rows: Rows,
    lengths: NDArray[np.int32],
    fill: NDArray[Any],
    masks: tuple[int, int, int, int],
    time_share: float,
    key: tuple[int, int, int],
) -> None:
    """Overwrite bands and spans of [rows, frames, mels] with `fill`, inside each true length.

    `masks` is (frequency masks, their width, time masks, their width); `key` is (seed, epoch, place in `augment`).
    """
    frequency_masks, frequency_width, time_masks, time_width = masks
    step_key = mix(epoch_key(key[0], key[1], AUGMENT), key[2])
    for slot, row in enumerate(rows):
        if row < 0:
            continue
        example, example_key = features[slot, : lengths[slot]], mix(step_key, row)
        for mask in range(frequency_masks):
            low, high = _span(mix(example_key, 2 * mask), len(fill), frequency_width)
            _fill(example, fill, low, high)
        widest = min(time_width, int(time_share * len(example)))
        for mask in range(time_masks):
            start, stop = _span(mix(example_key, 2 * mask + 1), len(example), widest)
            _fill(example[start:stop], fill, 0, len(fill))


@kernel()
def _span(key: np.uint64, extent: int, widest: int) -> tuple[int, int]:
    width = below(mix(key, 0), min(widest, extent) + 1)
    start = below(mix(key, 1), extent - width + 1)
    return start, start + width


@kernel()
def _fill(frames: NDArray[Any], fill: NDArray[Any], low: int, high: int) -> None:
    values = fill[low:high]
    for frame in range(len(frames)):
        target = frames[frame, low:high]
        for position in range(len(values)):
            target[position] = values[position]
