"""The compiled steps of a speech batch. Rows of `out` are flat: [rows, frames * mels] or [rows, samples]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Floats, Integers, kernel
from feedline.compiled.floats import HALVES_IN_HARDWARE
from feedline.compiled.memory import address_of, array_at, copy_bytes, fence, prefetch_line, stream_unfenced
from feedline.compiled.simd import VECTOR_BYTES, VECTOR_SIZE, aligned_zeros, load_halves, load_vector, stream_vector
from feedline.speech.augment.spec_augment import Masks, apply_time_masks
from feedline.speech.features.normalization import normalize
from feedline.store.checksums import BLOCK_BYTES
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.gather import zero
from feedline.store.index import Ragged
from feedline.store.native import mapped_address, no_leases, read_into, release
from feedline.store.ranges import CheckedRanges

# A tile is converted in the nearest cache and streamed out. It has whole frames, and fills whole cache lines.
_TILE_VALUES = 1280
_TILE_FRAMES = 16
_BYTES_AHEAD = 2048


@kernel(release_gil=True)
def gather_converted(
    files: ShardFiles,
    ranges: CheckedRanges,
    rows: Integers,
    like: NDArray[Any],
    mean: Floats,
    scale: Floats,
    masks: Masks,
    out: NDArray[Any],
) -> int:
    """Like `gather_as_stored`, for values with the dtype of `like`, which it converts, normalises and masks."""
    width = len(masks.fill)
    size = width * _TILE_FRAMES * max(_TILE_VALUES // (width * _TILE_FRAMES), 1)
    block = BLOCK_BYTES // like.itemsize
    scratch = np.empty(size + block, like.dtype)
    tile = np.empty(size, out.dtype)
    terms = aligned_zeros(3, size)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        count = min(ranges.size[row] // like.itemsize, out.shape[1]) if row >= 0 else 0
        if slot == 0 or masks.bands.shape[1]:
            _set_terms(mean, scale, masks, slot, terms)
        # A block is checked, and converted while it is still in the cache. A tile that it ends in waits for the next.
        done = 0
        for first in range(0, count, block):
            stop = min(first + block, count)
            start = first * like.itemsize
            values = scratch[: stop - done]
            address = mapped_address(files, leases, ranges, row, start, (stop - first) * like.itemsize)
            if address:
                values = array_at(address - (first - done) * like.itemsize, len(values), values)
            elif not read_into(values[first - done :], files, leases, ranges, row, start):
                failed = ranges.shard[row]
                break
            whole = len(values) if stop == count else len(values) // size * size
            _convert_chunk(values[:whole], terms, masks, slot, done // width, tile, out[slot, done:])
            if address or whole:  # Also from a mapping, since the next block may have to be read.
                copy_bytes(address_of(scratch), address_of(values[whole:]), (len(values) - whole) * like.itemsize)
            done += whole
        zero(out[slot, count:])
    fence()
    release(leases)
    return failed


@kernel(inner=True, counts_references=False)
def _convert_chunk(
    values: NDArray[Any],
    terms: Floats,
    masks: Masks,
    slot: int,
    first_frame: int,
    tile: NDArray[Any],
    out: NDArray[Any],
) -> None:
    widens = HALVES_IN_HARDWARE and np.iinfo(values.dtype).min == 0 and out.itemsize == 4
    frames = len(tile) // len(masks.fill)
    for start in range(0, len(values), len(tile)):
        part = values[start : start + len(tile)]
        target = out[start : start + len(part)]
        aligned = address_of(target) % VECTOR_BYTES == 0 and len(part) % VECTOR_SIZE == 0
        if widens and aligned and not _has_time_mask(masks, slot, first_frame, first_frame + frames):
            _stream_widened(address_of(part), terms, len(part), address_of(target))
        else:
            normalize(part, terms[0, : len(part)], terms[1], terms[2], tile)
            apply_time_masks(masks, slot, first_frame, tile)
            stream_unfenced(tile[: len(part)], target)
        first_frame += frames


@kernel(inner=True, counts_references=False)
def _set_terms(mean: Floats, scale: Floats, masks: Masks, slot: int, terms: Floats) -> None:
    """A value becomes `(value - terms[0]) * terms[1] + terms[2]`, which also masks the bands at no further cost."""
    width = len(masks.fill)
    for mel in range(width):
        terms[0, mel] = mean[mel] if len(mean) else 0
        terms[1, mel] = scale[mel] if len(mean) else 1
        terms[2, mel] = 0
    for mask in range(masks.bands.shape[1]):
        for mel in range(masks.bands[slot, mask, 0], masks.bands[slot, mask, 1]):
            terms[1, mel] = 0
            terms[2, mel] = masks.fill[mel]
    for term in range(3):
        for start in range(width, terms.shape[1], width):
            copy_bytes(address_of(terms[term, start:]), address_of(terms[term]), masks.fill.nbytes)


@kernel(inner=True)
def _stream_widened(source: int, terms: Floats, count: int, target: int) -> None:
    """The usual case, float16 to float32, straight from registers: reading then goes on while the writes drain.

    It repeats the arithmetic of `normalize` for speed: through that and a tile, a batch takes 1.3 to 1.4 times as long.
    """
    rows = terms.shape[1] // VECTOR_SIZE
    for number in range(count // VECTOR_SIZE):
        halves = source + number * (VECTOR_BYTES // 2)
        prefetch_line(halves + _BYTES_AHEAD)
        mean = load_vector(terms, number)
        scale = load_vector(terms, rows + number)
        bias = load_vector(terms, 2 * rows + number)
        stream_vector(target + number * VECTOR_BYTES, (load_halves(halves) - mean) * scale + bias)


@kernel(inner=True, counts_references=False)
def _has_time_mask(masks: Masks, slot: int, first_frame: int, stop_frame: int) -> bool:
    spans = masks.spans
    masked = False
    for mask in range(spans.shape[1]):
        masked |= max(spans[slot, mask, 0], first_frame) < min(spans[slot, mask, 1], stop_frame)
    return masked


@kernel()
def gather_tokens(tokens: Ragged, rows: Integers, width: int, pad: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    out = np.full((len(rows), width), pad, np.int32)
    lengths = np.zeros(len(rows), np.int32)
    for slot, row in enumerate(rows):
        if row >= 0:
            source = tokens.values[tokens.bounds[row] : tokens.bounds[row + 1]]
            target = out[slot]
            lengths[slot] = len(source)
            for position in range(len(source)):
                target[position] = source[position]
    return out, lengths
