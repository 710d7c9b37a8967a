"""Gaussian blur of a patch, in place and in one pass over it."""

import numpy as np

from feedline.compiled import Floats, kernel


@kernel(inner=True)
def blur(patch: Floats, sigmas: tuple[float, float, float]) -> None:
    """Each plane is blurred within itself into a ring of planes, which is still in the cache when they are mixed."""
    width, height, depth = patch.shape
    along_x = _weights(sigmas[0], width)
    along_y = _weights(sigmas[1], height)
    along_z = _weights(sigmas[2], depth)
    reach = len(along_x) - 1
    ring = np.empty((min(2 * reach + 1, width), height, depth), np.float32)
    rows = np.empty((height, depth), np.float32)
    padded = np.empty(depth + 2 * len(along_z), np.float32)
    for x in range(width + reach):
        if x < width:
            for y in range(height):
                _blur_row(patch[x, y], along_z, padded, rows[y])
            plane = ring[x % len(ring)]
            for y in range(height):
                _scale(rows[y], along_y[0], plane[y])
                for tap in range(1, len(along_y)):
                    _add_pair(
                        rows[_mirrored(y - tap, height)], rows[_mirrored(y + tap, height)], along_y[tap], plane[y]
                    )
        done = x - reach
        if done >= 0:
            target = patch[done].reshape(-1)
            _scale(ring[done % len(ring)].reshape(-1), along_x[0], target)
            for tap in range(1, len(along_x)):
                before = ring[_mirrored(done - tap, width) % len(ring)].reshape(-1)
                after = ring[_mirrored(done + tap, width) % len(ring)].reshape(-1)
                _add_pair(before, after, along_x[tap], target)


@kernel(inner=True)
def _weights(sigma: float, length: int) -> Floats:
    """From the middle outwards, as far as batchgeneratorsv2's reach."""
    weights = np.ones(1 + (int(3 * sigma + 0.25) if length > 1 else 0), np.float32)
    total = 1.0
    for tap in range(1, len(weights)):
        weights[tap] = np.exp(-0.5 * (tap / sigma) ** 2)
        total += 2 * weights[tap]
    for tap in range(len(weights)):
        weights[tap] /= total
    return weights


@kernel(inner=True, counts_references=False)
def _mirrored(position: int, length: int) -> int:
    while position < 0 or position >= length:
        position = -position if position < 0 else 2 * (length - 1) - position
    return position


@kernel(inner=True, counts_references=False)
def _blur_row(row: Floats, weights: Floats, padded: Floats, out: Floats) -> None:
    reach = len(weights) - 1
    _scale(row, np.float32(1), padded[reach : reach + len(row)])
    for tap in range(1, reach + 1):
        padded[reach - tap] = row[_mirrored(-tap, len(row))]
        padded[reach + len(row) - 1 + tap] = row[_mirrored(len(row) - 1 + tap, len(row))]
    _scale(row, weights[0], out)
    for tap in range(1, reach + 1):
        _add_pair(padded[reach - tap :], padded[reach + tap :], weights[tap], out)


@kernel(inner=True, counts_references=False)
def _scale(values: Floats, weight: np.float32, out: Floats) -> None:
    for position in range(len(out)):
        out[position] = weight * values[position]


@kernel(inner=True, counts_references=False)
def _add_pair(first: Floats, second: Floats, weight: np.float32, out: Floats) -> None:
    for position in range(len(out)):
        out[position] += weight * (first[position] + second[position])
