"""The power spectra of eight frames at once, each frame in one element of a SIMD vector.

A library's FFT works along one frame, and leaves its result in memory for the next step to read across frames. This
one is several times as quick, since every operation fills a vector and nothing leaves the cache.
"""

from typing import NamedTuple

import numpy as np

from feedline.compiled import Floats, Integers, kernel
from feedline.compiled.simd import Vector, broadcast, load_vector, store_vector

Complex = tuple[Vector, Vector]


class FftTables(NamedTuple):
    """Tables for frames of one size, a power of two."""

    twiddles: Floats
    """[size, 2]: the real and imaginary parts of exp(-2πi k / size)."""
    bit_reversed: Integers
    """Where the transform leaves each frequency: at its number with the bits reversed."""

    @classmethod
    def of_size(cls, size: int) -> "FftTables":
        twiddles = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64).view(np.float32).reshape(size, 2)
        bit_reversed = np.zeros(1, np.int64)
        while len(bit_reversed) < size // 2:
            bit_reversed = np.concatenate([2 * bit_reversed, 2 * bit_reversed + 1])
        return cls(twiddles, np.append(bit_reversed, 0))


@kernel(inner=True)
def power_spectra(samples: Floats, tables: FftTables, power: Floats) -> None:
    """From `samples` [size, VECTOR_SIZE], which it overwrites, to `power` [size / 2 + 1, VECTOR_SIZE]."""
    twiddles, bit_reversed = tables
    points = len(twiddles) // 2
    # Pairs of samples count as complex points, so that the transform is half as long.
    _transform(samples, twiddles)
    half = broadcast(0.5)
    for low in range(points // 2 + 1):
        high = points - low
        low_real, low_imaginary = _point(samples, bit_reversed[low])
        high_real, high_imaginary = _point(samples, bit_reversed[high])
        # The spectra of the even and of the odd samples, from which both frequencies follow.
        even_real = (low_real + high_real) * half
        even_imaginary = (low_imaginary - high_imaginary) * half
        odd = (low_imaginary + high_imaginary) * half, (high_real - low_real) * half
        odd_real, odd_imaginary = _multiply(odd, _twiddle(twiddles, low))
        store_vector(power, low, _squared_magnitude(even_real + odd_real, even_imaginary + odd_imaginary))
        store_vector(power, high, _squared_magnitude(even_real - odd_real, even_imaginary - odd_imaginary))


@kernel(inner=True)
def _transform(values: Floats, twiddles: Floats) -> None:
    """Decimation in frequency, in place, with radix 4, and radix 2 for a last odd stage."""
    points = len(twiddles) // 2
    span = points
    while span >= 4:
        quarter = span // 4
        stride = len(twiddles) // span
        for first in range(quarter):
            angle = first * stride
            once = _twiddle(twiddles, angle)
            twice = _twiddle(twiddles, 2 * angle)
            thrice = _twiddle(twiddles, 3 * angle)
            for a in range(first, points, span):
                b = a + quarter
                c = a + 2 * quarter
                d = a + 3 * quarter
                ac_real, ac_imaginary, ac_diff_real, ac_diff_imaginary = _butterfly(values, a, c)
                bd_real, bd_imaginary, bd_diff_real, bd_diff_imaginary = _butterfly(values, b, d)
                at_b = (ac_real - bd_real, ac_imaginary - bd_imaginary)
                at_c = (ac_diff_real + bd_diff_imaginary, ac_diff_imaginary - bd_diff_real)
                at_d = (ac_diff_real - bd_diff_imaginary, ac_diff_imaginary + bd_diff_real)
                if first:
                    at_b = _multiply(at_b, twice)
                    at_c = _multiply(at_c, once)
                    at_d = _multiply(at_d, thrice)
                _set_point(values, a, (ac_real + bd_real, ac_imaginary + bd_imaginary))
                _set_point(values, b, at_b)
                _set_point(values, c, at_c)
                _set_point(values, d, at_d)
        span = quarter
    if span == 2:
        for a in range(0, points, 2):
            parts = _butterfly(values, a, a + 1)
            _set_point(values, a, parts[:2])
            _set_point(values, a + 1, parts[2:])


@kernel(inner=True)
def _point(values: Floats, number: int) -> Complex:
    return load_vector(values, 2 * number), load_vector(values, 2 * number + 1)


@kernel(inner=True)
def _set_point(values: Floats, number: int, point: Complex) -> None:
    store_vector(values, 2 * number, point[0])
    store_vector(values, 2 * number + 1, point[1])


@kernel(inner=True)
def _butterfly(values: Floats, first: int, second: int) -> tuple[Vector, Vector, Vector, Vector]:
    """The sum and then the difference of two points, each as a real and an imaginary part."""
    one = _point(values, first)
    other = _point(values, second)
    return one[0] + other[0], one[1] + other[1], one[0] - other[0], one[1] - other[1]


@kernel(inner=True)
def _twiddle(twiddles: Floats, number: int) -> Complex:
    return broadcast(twiddles[np.uint64(number), 0]), broadcast(twiddles[np.uint64(number), 1])


@kernel(inner=True)
def _multiply(point: Complex, factor: Complex) -> Complex:
    return point[0] * factor[0] - point[1] * factor[1], point[0] * factor[1] + point[1] * factor[0]


@kernel(inner=True)
def _squared_magnitude(real: Vector, imaginary: Vector) -> Vector:
    return real * real + imaginary * imaginary
