"""Cuts a batch of patches in one compiled call, a plane at a time, so that each step finds its input in the cache."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from feedline.compiled import kernel
from feedline.compiled.floats import number_in, put_number
from feedline.compiled.memory import stream_copy
from feedline.plan.order import mix
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import ALL_READ, Leases, no_leases, read_into, release
from feedline.volume import planes
from feedline.volume.box import Box, StoredArray, open_box
from feedline.volume.planes import Integers, Matrix

Floats = NDArray[np.float32]

# Noise is looked up, four voxels to a hash, among evenly spaced quantiles of the normal distribution.
_QUANTILES = ndtri((np.arange(4096) + 0.5) / 4096).astype(np.float32)


class IntensityTerms(NamedTuple):
    """A voxel becomes `value * gain + bias + sigma * noise`."""

    terms: NDArray[np.float64]
    """[rows, 3, channels]: gain, bias and sigma."""
    seeds: Integers

    @classmethod
    def plain(cls, rows: int, channels: int) -> "IntensityTerms":
        terms = np.zeros((rows, 3, channels))
        terms[:, 0] = 1
        return cls(terms, np.zeros(rows, np.int64))


class DtypeConversion(NamedTuple):
    like: NDArray[Any]
    """Empty, with the stored dtype."""
    from_half: bool
    to_half: bool
    as_stored: bool
    """The dtypes agree and the tone is plain."""


@kernel(release_gil=True)
def cut_images(
    files: ShardFiles,
    stored: StoredArray,
    rows: Integers,
    matrices: Matrix,
    intensity: IntensityTerms,
    conversion: DtypeConversion,
    out: NDArray[Any],
) -> int:
    """Fill `out` [rows, X, Y, Z, C]. Returns ALL_READ, or a shard that failed."""
    _, width, height, depth, channels = out.shape
    flat = (height, depth * channels)
    copied = np.empty(flat, conversion.like.dtype)
    warped = np.empty(flat, np.float32)
    noise = np.zeros(height * flat[1] + 3, np.float32)
    finished = np.empty(flat, out.dtype)
    spans = np.empty((height, 2), np.int64)
    terms = np.empty((3, flat[1]), np.float32)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        if row < 0:
            out[slot].fill(0)
            continue
        matrix = matrices[slot]
        shape = stored.shapes[row]
        box, limits, inside = _open_patch(files, leases, stored, row, matrix, (width, height, depth), conversion.like)
        if len(box.values) == 0:
            failed = stored.places.shard[row]
            break
        whole_numbers = _is_whole(matrix)
        noisy = _spread(intensity.terms[slot], terms)
        if inside and whole_numbers and conversion.as_stored and planes.stream_patch(box, matrix, out[slot]):
            continue
        _span_everything(spans, depth)
        for x in range(width):
            if not inside:
                planes.find_spans(matrix, x, depth, shape, spans)
            if noisy:
                _draw_noise(mix(np.uint64(intensity.seeds[slot]), x), noise)
            if not whole_numbers:
                planes.linear_plane(box, limits, matrix, x, spans, conversion.from_half, warped)
                _finish(warped, terms, noise, conversion, finished)
            else:
                planes.copy_plane(box, matrix, x, spans, copied)
                if conversion.as_stored:
                    _emit(copied, spans, inside, channels, out[slot, x])
                    continue
                _finish(copied, terms, noise, conversion, finished)
            _emit(finished, spans, inside, channels, out[slot, x])
    release(leases)
    return failed


@kernel(release_gil=True)
def cut_labels(files: ShardFiles, stored: StoredArray, rows: Integers, matrices: Matrix, out: NDArray[Any]) -> int:
    """The same for `out` [rows, X, Y, Z] in the stored dtype, by nearest neighbour."""
    _, width, height, depth = out.shape
    plane = np.empty((height, depth), out.dtype)
    spans = np.empty((height, 2), np.int64)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        if row < 0:
            out[slot].fill(0)
            continue
        matrix = matrices[slot]
        shape = stored.shapes[row]
        box, limits, inside = _open_patch(files, leases, stored, row, matrix, (width, height, depth), plane[0])
        if len(box.values) == 0:
            failed = stored.places.shard[row]
            break
        whole_numbers = _is_whole(matrix)
        if inside and whole_numbers and planes.stream_patch(box, matrix, out[slot]):
            continue
        _span_everything(spans, depth)
        for x in range(width):
            if not inside:
                planes.find_spans(matrix, x, depth, shape, spans)
            if whole_numbers:
                planes.copy_plane(box, matrix, x, spans, plane)
            else:
                planes.nearest_plane(box, limits, matrix, x, spans, plane)
            _emit(plane, spans, inside, 1, out[slot, x])
    release(leases)
    return failed


@kernel(release_gil=True)
def pick_foreground(
    files: ShardFiles, places: ByteRanges, rows: Integers, shares: NDArray[np.float64], out: NDArray[np.int32]
) -> int:
    """For each row that is not -1, read the voxel that lies `share` of the way through its foreground list."""
    for slot, row in enumerate(rows):
        if row >= 0:
            size = out[slot].nbytes
            offset = places.offset[row] + int(shares[slot] * (places.size[row] // size)) * size
            if not read_into(out[slot], files, places.shard[row], offset):
                return int(places.shard[row])
    return ALL_READ


@kernel(inline="always")
def _open_patch(
    files: ShardFiles,
    leases: Leases,
    stored: StoredArray,
    row: int,
    matrix: Matrix,
    size: tuple[int, int, int],
    like: NDArray[Any],
) -> tuple[Box, Integers, bool]:
    """The box that a patch needs, with what `planes.reach` says of it."""
    limits, inside = planes.reach(matrix, size, stored.shapes[row])
    xs = (limits[0, 0], limits[1, 0] + 1, 1)
    ys = (limits[0, 1], limits[1, 1] + 1)
    return open_box(files, leases, stored, row, xs, ys, like), limits, inside


@kernel(inner=True)
def _is_whole(matrix: Matrix) -> bool:
    whole = True
    for value in matrix.flat:
        whole = whole and value == np.floor(value)
    return whole


@kernel(inner=True)
def _span_everything(spans: Integers, depth: int) -> None:
    for y in range(len(spans)):
        spans[y, 0] = 0
        spans[y, 1] = depth


@kernel(inner=True)
def _spread(by_channel: NDArray[np.float64], terms: Floats) -> bool:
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
def _finish(
    plane: NDArray[Any], terms: Floats, noise: Floats, conversion: DtypeConversion, target: NDArray[Any]
) -> None:
    gain = terms[0]
    bias = terms[1]
    sigma = terms[2]
    from_half = conversion.from_half
    to_half = conversion.to_half
    for y in range(len(plane)):
        source = plane[y]
        row = target[y]
        row_noise = noise[y * len(gain) :]
        for position in range(len(gain)):
            value = number_in(source[position], from_half) * gain[position] + bias[position]
            put_number(row, position, value + sigma[position] * row_noise[position], to_half)


@kernel(inner=True)
def _emit(plane: NDArray[Any], spans: Integers, inside: bool, channels: int, target: NDArray[Any]) -> None:
    if not inside:
        planes.zero_outside(spans, channels, plane)
    stream_copy(plane, target)
