"""The power spectra of eight frames at once, each frame in one element of a SIMD vector.

A library's FFT works along one frame, and leaves its result in memory for the next step to read across frames. This
one is several times as quick, since every operation fills a vector and nothing leaves the cache.
"""

import math
from typing import NamedTuple

import numpy as np

from feedline.compiled import Floats, Integers, kernel
from feedline.compiled.simd import Vector, broadcast, load_vector, store_vector

Complex = tuple[Vector, Vector]


class FftTables(NamedTuple):
    """Tables for frames of one size. An odd size is doubled, by putting a zero after each sample."""

    twiddles: Floats
    """[size, 2]: the real and imaginary parts of exp(-2πi k / size)."""
    places: Integers
    """Where the transform leaves each frequency. For a power of two, at its number with the bits reversed."""
    odd_factors: Integers
    """The primes other than 2 whose product is in the number of points."""
    is_doubled: bool

    @classmethod
    def of_size(cls, frame_size: int) -> "FftTables":
        size = 2 * frame_size if frame_size % 2 else frame_size
        twiddles = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64).view(np.float32).reshape(size, 2)
        factors = _prime_factors(size // 2)
        places = np.zeros(1, np.int64)
        for factor in factors:  # From the last stage to the first.
            places = (places[:, None] + len(places) * np.arange(factor)).reshape(-1)
        odd_factors = np.array([factor for factor in reversed(factors) if factor > 2], np.int64)
        return cls(twiddles, np.append(places, 0), odd_factors, size != frame_size)


def _prime_factors(number: int) -> list[int]:
    """Ascending."""
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return [*factors, number] if number > 1 else factors


@kernel(inner=True)
def power_spectra(samples: Floats, tables: FftTables, power: Floats) -> None:
    """From `samples` [size, VECTOR_SIZE], which it overwrites, to `power` [size / 2 + 1, VECTOR_SIZE].

    The size is that of the tables. `power` is also scratch space, and needs as many rows as `samples`.
    """
    twiddles, places, odd_factors, is_doubled = tables
    points = len(twiddles) // 2
    for time in range(points - 1 if is_doubled else -1, -1, -1):
        _set_point(samples, time, (load_vector(samples, time), broadcast(0)))
    # Pairs of samples count as complex points, so that the transform is half as long.
    span = points
    for factor in odd_factors:
        if factor == 5:
            _radix_5(samples, twiddles, span)
        else:
            _odd_radix(samples, twiddles, span, factor, power)
        span //= factor
    _even_radices(samples, twiddles, span)
    half = broadcast(0.5)
    for low in range(points // 2 + 1):
        high = points - low
        low_real, low_imaginary = _point(samples, places[low])
        high_real, high_imaginary = _point(samples, places[high])
        # The spectra of the even and of the odd samples, from which both frequencies follow.
        even_real = (low_real + high_real) * half
        even_imaginary = (low_imaginary - high_imaginary) * half
        odd = (low_imaginary + high_imaginary) * half, (high_real - low_real) * half
        odd_real, odd_imaginary = _multiply(odd, _twiddle(twiddles, low))
        store_vector(power, low, _squared_magnitude(even_real + odd_real, even_imaginary + odd_imaginary))
        store_vector(power, high, _squared_magnitude(even_real - odd_real, even_imaginary - odd_imaginary))


@kernel(inner=True)
def _odd_radix(values: Floats, twiddles: Floats, span: int, radix: int, scratch: Floats) -> None:
    """One stage of decimation in frequency, in place, on each run of `span` points."""
    part = span // radix
    root = len(twiddles) // radix
    for first in range(part):
        angle = first * (len(twiddles) // span)
        for start in range(first, len(twiddles) // 2, span):
            zeroth = _point(values, start)
            total = zeroth
            # Opposite points have conjugate factors, so their sum needs only the cosine, and their difference the sine.
            for number in range(1, radix // 2 + 1):
                parts = _butterfly(values, start + number * part, start + (radix - number) * part)
                _set_point(scratch, number, parts[:2])
                _set_point(scratch, radix - number, parts[2:])
                total = (total[0] + parts[0], total[1] + parts[1])
            _set_point(values, start, total)
            for frequency in range(1, radix // 2 + 1):
                even = zeroth
                odd = (broadcast(0), broadcast(0))
                for number in range(1, radix // 2 + 1):
                    cosine, sine = _twiddle(twiddles, frequency * number % radix * root)
                    even = _add_scaled(even, _point(scratch, number), cosine)
                    odd = _add_scaled(odd, _point(scratch, radix - number), sine)
                _set_opposites(values, twiddles, (start, part, angle), frequency, radix - frequency, even, odd)


@kernel(inner=True)
def _radix_5(values: Floats, twiddles: Floats, span: int) -> None:
    """`_odd_radix` in registers, since windows of 25 ms have this factor."""
    part = span // 5
    cosine_1, sine_1 = _twiddle(twiddles, len(twiddles) // 5)
    cosine_2, sine_2 = _twiddle(twiddles, len(twiddles) // 5 * 2)
    for first in range(part):
        angle = first * (len(twiddles) // span)
        for start in range(first, len(twiddles) // 2, span):
            zeroth = _point(values, start)
            outer = _butterfly(values, start + part, start + 4 * part)
            inner = _butterfly(values, start + 2 * part, start + 3 * part)
            _set_point(values, start, (zeroth[0] + outer[0] + inner[0], zeroth[1] + outer[1] + inner[1]))
            even = _add_scaled(_add_scaled(zeroth, outer[:2], cosine_1), inner[:2], cosine_2)
            odd = (outer[2] * sine_1 + inner[2] * sine_2, outer[3] * sine_1 + inner[3] * sine_2)
            _set_opposites(values, twiddles, (start, part, angle), 1, 4, even, odd)
            even = _add_scaled(_add_scaled(zeroth, outer[:2], cosine_2), inner[:2], cosine_1)
            odd = (outer[2] * sine_2 - inner[2] * sine_1, outer[3] * sine_2 - inner[3] * sine_1)
            _set_opposites(values, twiddles, (start, part, angle), 2, 3, even, odd)


@kernel(inner=True, counts_references=False, forceinline=True)
def _set_opposites(
    values: Floats, twiddles: Floats, where: tuple[int, int, int], low: int, high: int, even: Complex, odd: Complex
) -> None:
    """The outputs `even ± i odd` of a butterfly. `where` is its first point, the step to the next, and its angle."""
    start, part, angle = where
    at_low = _multiply((even[0] - odd[1], even[1] + odd[0]), _twiddle(twiddles, low * angle))
    at_high = _multiply((even[0] + odd[1], even[1] - odd[0]), _twiddle(twiddles, high * angle))
    _set_point(values, start + low * part, at_low)
    _set_point(values, start + high * part, at_high)


@kernel(inner=True)
def _add_scaled(total: Complex, point: Complex, factor: Vector) -> Complex:
    return total[0] + point[0] * factor, total[1] + point[1] * factor


@kernel(inner=True)
def _even_radices(values: Floats, twiddles: Floats, span: int) -> None:
    """The remaining stages, for a `span` that is a power of two: radix 4, and radix 2 for a last odd stage."""
    points = len(twiddles) // 2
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
