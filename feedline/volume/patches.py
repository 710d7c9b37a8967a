"""Cuts a batch of patches in one compiled call, a strip at a time, so that each step finds its input in the cache.

A strip is some rows of one x plane of a patch: [rows, Z * C].
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.compiled.memory import address_of, copy_bytes, fence, stream_unfenced
from feedline.compiled.simd import VECTOR_SIZE
from feedline.compiled.zstd import Bytes
from feedline.plan.order import mix
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.gather import zero
from feedline.store.native import no_leases, release
from feedline.volume import strips, warp
from feedline.volume.box import Box, StoredArray, Triple, decompress_box, open_box
from feedline.volume.intensity import DtypeConversion, IntensityTerms, changes_values, convert, draw_noise, repeat_terms
from feedline.volume.tiles import Tiles

# A warp goes through all planes for this many rows at a time. The voxels that one strip has fetched are then still
# in the cache for the strips of the next planes. A multiple of 4, as `draw_noise` needs.
_WARPED_ROWS = 32


class Placement(NamedTuple):
    """Where a batch's patches lie."""

    rows: Integers
    matrices: Doubles
    """[rows, 4, 4]: from a patch's voxels to its volume's."""
    margins: Doubles
    """[rows, 3]: how far an elastic warp can reach past the patch, in its voxels."""
    regions: Doubles
    """[rows, 3, 5]: what `read_tiles` needs. Empty without compression."""


@kernel(release_gil=True)
def cut_patches(
    files: ShardFiles,
    stored: StoredArray,
    tiles: Tiles | None,
    room: Bytes,
    placement: Placement,
    spline: warp.Spline | None,
    intensity: IntensityTerms | None,
    conversion: DtypeConversion,
    streamed: NDArray[np.bool_],
    out: NDArray[Any],
) -> int:
    """Fill `out`, which is [rows, C, X, Y, Z, 1] or [rows, 1, X, Y, Z, C]. Returns ALL_READ, or a row that failed.

    Without `intensity` the voxels are labels: they keep their values, and are resampled by nearest neighbour.
    The rows that are `streamed` are written past the cache, which is quicker unless they are worked on next.
    """
    size = (out.shape[2], out.shape[3], out.shape[4])
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(placement.rows):
        if row < 0:
            zero(out[slot].reshape(-1))
            continue
        matrix = placement.matrices[slot]
        limits, inside = _bounding_box(matrix, size, placement.margins[slot], stored.shapes[row])
        if tiles is None:
            box = open_box(files, leases, stored, row, limits, 1, conversion.like)
        else:
            box = decompress_box(
                files, leases, stored, tiles, row, limits, placement.regions[slot], room, conversion.like
            )
        if len(box.values) == 0:
            failed = row
            break
        elastic = placement.margins[slot].any()
        on_grid = not elastic and (matrix == np.floor(matrix)).all()
        as_stored = on_grid and conversion.same_dtype
        if intensity is not None:
            as_stored = as_stored and not changes_values(intensity, slot)
        is_plain = as_stored and inside and streamed[slot] and out.shape[1] == 1
        if not (is_plain and strips.stream_patch(box, matrix, out[slot, 0])):
            view = warp.View(matrix, limits, stored.shapes[row], inside, on_grid, elastic)
            _cut_patch(box, view, slot, spline, intensity, conversion, as_stored, streamed[slot], out[slot])
    release(leases)
    fence()
    return failed


@kernel(inner=True)
def _cut_patch(
    box: Box,
    view: warp.View,
    slot: int,
    spline: warp.Spline | None,
    intensity: IntensityTerms | None,
    conversion: DtypeConversion,
    as_stored: bool,
    streamed: bool,
    out: NDArray[Any],
) -> None:
    _, width, height, depth, _ = out.shape
    length = depth * box.channels
    most = height if view.on_grid else min(height, _WARPED_ROWS)
    copied = np.empty((most, length), conversion.like.dtype)
    warped = np.zeros((most + VECTOR_SIZE, length), np.float32)
    converted = np.empty((most, length), out.dtype)
    one_channel = np.empty((most, depth), out.dtype)
    noise = np.zeros(most * length + 3, np.float32)
    terms = np.empty((5, length), np.float32)
    fills = np.zeros(length, out.dtype)
    all_spans = np.empty((most, 2), np.int64)
    all_spans[:, 0] = 0
    all_spans[:, 1] = depth
    work = warp.new_workspace(most, depth)
    if intensity is not None:
        noisy = repeat_terms(intensity, slot, conversion.to_half, terms, fills)
    for y in range(0, height, most):
        count = min(most, height - y)
        spans = all_spans[:count]
        result = converted[:count]
        for x in range(width):
            if not view.inside and not view.elastic:
                strips.find_spans(view.matrix, x, y, depth, view.shape, spans)
            if spline is not None and view.elastic:
                warp.displace_strip(spline, slot, view, x, y, count, work)
            if as_stored:
                strips.copy_strip(box, view.matrix, x, y, spans, result)
            elif intensity is None:
                warp.nearest_strip(box, view, x, y, spans, work, result)
            else:
                if noisy:
                    draw_noise(mix(np.uint64(intensity.seeds[slot]), x), y * length, count * length, noise)
                if view.on_grid:
                    strips.copy_strip(box, view.matrix, x, y, spans, copied)
                    convert(copied[:count], terms, noise, conversion, result)
                else:
                    warp.linear_strip(box, view, x, y, spans, intensity.window, conversion.from_half, work, warped)
                    convert(warped[:count], terms, noise, conversion, result)
            if view.elastic:
                strips.fill_where(work.outside, box.channels, fills, result)
            elif not view.inside:
                strips.fill_outside(spans, box.channels, fills, result)
            for channel in range(len(out)):
                if len(out) > 1:
                    strips.pick_channel(result, channel, box.channels, one_channel[:count])
                _write(one_channel[:count] if len(out) > 1 else result, streamed, out[channel, x, y : y + count])


@kernel(inner=True, counts_references=False)
def _write(strip: NDArray[Any], streamed: bool, target: NDArray[Any]) -> None:
    if streamed:
        stream_unfenced(strip, target)
    else:
        copy_bytes(address_of(target), address_of(strip), target.nbytes)


@kernel(inner=True)
def _bounding_box(matrix: Doubles, size: Triple, margins: Doubles, shape: Integers) -> tuple[Integers, bool]:
    """The first and last voxel [2, 3] that a patch needs, and whether all of it lies inside the volume."""
    limits = np.empty((2, 3), np.int64)
    inside = True
    for axis in range(3):
        low = matrix[axis, 3]
        high = matrix[axis, 3]
        for column in range(3):
            margin = abs(matrix[axis, column]) * margins[column]
            low += min(matrix[axis, column] * (size[column] - 1), 0.0) - margin
            high += max(matrix[axis, column] * (size[column] - 1), 0.0) + margin
        inside = inside and low >= 0 and high <= shape[axis] - 1
        limits[0, axis] = min(max(math.floor(low), 0), shape[axis] - 1)
        limits[1, axis] = min(max(math.ceil(high), 0), shape[axis] - 1)
    return limits, inside
