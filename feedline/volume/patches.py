"""Cuts a batch of patches in one compiled call, a plane at a time, so that each step finds its input in the cache."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import store_nearest, to_float32
from feedline.compiled.memory import stream_copy
from feedline.plan.order import mix
from feedline.store.files import ShardFiles
from feedline.store.gather import zero
from feedline.store.index import ByteRanges
from feedline.store.native import ALL_READ, no_leases, read_into, release
from feedline.volume import planes
from feedline.volume.box import StoredArray, open_box

# Noise is looked up, four voxels to a hash, among evenly spaced quantiles of the normal distribution.
_QUANTILES = ndtri((np.arange(4096) + 0.5) / 4096).astype(np.float32)


class IntensityTerms(NamedTuple):
    """A voxel becomes `value * gain + bias + sigma * noise`."""

    terms: Doubles
    """[rows, 3, channels]: gain, bias and sigma."""
    seeds: Integers


class DtypeConversion(NamedTuple):
    like: NDArray[Any]
    """Empty, with the stored dtype."""
    from_half: bool
    to_half: bool
    as_stored: bool
    """The dtypes agree and no intensity is changed."""


@kernel(release_gil=True)
def cut_images(
    files: ShardFiles,
    stored: StoredArray,
    rows: Integers,
    matrices: Doubles,
    intensity: IntensityTerms | None,
    conversion: DtypeConversion,
    out: NDArray[Any],
) -> int:
    """Fill `out` [rows, X, Y, Z, C]. Returns ALL_READ, or a shard that failed.

    Without `intensity` the voxels are labels: they keep their values, and are resampled by nearest neighbour.
    """
    _, width, height, depth, channels = out.shape
    flat = (height, depth * channels)
    copied = np.empty(flat, conversion.like.dtype)
    warped = np.empty(flat, np.float32)
    noise = np.zeros(height * flat[1] + 3, np.float32)
    converted = np.empty(flat, out.dtype)
    spans = np.empty((height, 2), np.int64)
    terms = np.empty((3, flat[1]), np.float32)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        if row < 0:
            zero(out[slot].reshape(-1))
            continue
        matrix = matrices[slot]
        limits, inside = planes.bounding_box(matrix, (width, height, depth), stored.shapes[row])
        xs = (limits[0, 0], limits[1, 0] + 1, 1)
        ys = (limits[0, 1], limits[1, 1] + 1)
        box = open_box(files, leases, stored, row, xs, ys, conversion.like)
        if len(box.values) == 0:
            failed = stored.places.shard[row]
            break
        on_grid = (matrix == np.floor(matrix)).all()
        if inside and on_grid and conversion.as_stored and planes.stream_patch(box, matrix, out[slot]):
            continue
        if intensity is not None:
            noisy = _repeat_terms(intensity.terms[slot], terms)
        spans[:, 0] = 0
        spans[:, 1] = depth
        for x in range(width):
            if not inside:
                planes.find_spans(matrix, x, depth, stored.shapes[row], spans)
            if on_grid:
                planes.copy_plane(box, matrix, x, spans, copied)
            elif intensity is None:
                planes.nearest_plane(box, limits, matrix, x, spans, copied)
            if intensity is None or (on_grid and conversion.as_stored):
                _write_plane(copied, spans, inside, channels, out[slot, x])
                continue
            if noisy:
                _draw_noise(mix(np.uint64(intensity.seeds[slot]), x), noise)
            if on_grid:
                _convert(copied, terms, noise, conversion, converted)
            else:
                planes.linear_plane(box, limits, matrix, x, spans, conversion.from_half, warped)
                _convert(warped, terms, noise, conversion, converted)
            _write_plane(converted, spans, inside, channels, out[slot, x])
    release(leases)
    return failed


def cut_labels(files: ShardFiles, stored: StoredArray, rows: Integers, matrices: Doubles, out: NDArray[Any]) -> int:
    """Like `cut_images`, for `out` [rows, X, Y, Z] in the stored dtype."""
    conversion = DtypeConversion(np.empty(0, out.dtype), from_half=False, to_half=False, as_stored=True)
    return cut_images(files, stored, rows, matrices, None, conversion, out[..., None])


@kernel(release_gil=True)
def pick_foreground(
    files: ShardFiles, ranges: ByteRanges, rows: Integers, fractions: Doubles, out: NDArray[np.int32]
) -> int:
    """For each row that is not -1, read the voxel that lies its fraction of the way through its foreground list."""
    for slot, row in enumerate(rows):
        if row >= 0:
            size = out[slot].nbytes
            offset = ranges.offset[row] + int(fractions[slot] * (ranges.size[row] // size)) * size
            if not read_into(out[slot], files, ranges.shard[row], offset):
                return int(ranges.shard[row])
    return ALL_READ


@kernel(inner=True)
def _repeat_terms(by_channel: Doubles, terms: Floats) -> bool:
    """Repeat each channel's terms along a row, so that the loop over it needs no channel. True if there is noise."""
    noisy = False
    for position in range(terms.shape[1]):
        for term in range(3):
            terms[term, position] = by_channel[term, position % by_channel.shape[1]]
        noisy = noisy or terms[2, position] > 0
    return noisy


@kernel(inner=True)
def _draw_noise(key: np.uint64, noise: Floats) -> None:
    for group in range(len(noise) // 4):
        bits = mix(key, group)
        for part in range(4):
            noise[np.uint64(4 * group + part)] = _QUANTILES[(bits >> np.uint64(16 * part)) & np.uint64(4095)]


@kernel(inner=True, counts_references=False)
def _convert(
    plane: NDArray[Any], terms: Floats, noise: Floats, conversion: DtypeConversion, target: NDArray[Any]
) -> None:
    gain = terms[0]
    bias = terms[1]
    sigma = terms[2]
    for y in range(len(plane)):
        source = plane[y]
        row = target[y]
        row_noise = noise[y * len(gain) :]
        for position in range(len(gain)):
            value = to_float32(source[position], conversion.from_half) * gain[position] + bias[position]
            store_nearest(row, position, value + sigma[position] * row_noise[position], conversion.to_half)


@kernel(inner=True)
def _write_plane(plane: NDArray[Any], spans: Integers, inside: bool, channels: int, target: NDArray[Any]) -> None:
    if not inside:
        planes.zero_outside(spans, channels, plane)
    stream_copy(plane, target)
