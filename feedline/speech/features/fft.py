"""The power spectra of eight frames at once, each frame in one lane.

A library's FFT works along one frame, and leaves its result in memory for the next step to read across frames. This
one is several times as quick, since every operation fills a vector and nothing leaves the cache.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.lanes import Lanes, row, set_row, spread

Floats = NDArray[np.float32]
Complex = tuple[Lanes, Lanes]


class Fourier(NamedTuple):
    """Tables for frames of one size, a power of two."""

    turns: Floats
    """[size, 2]: the real and imaginary parts of exp(-2πi k / size)."""
    places: NDArray[np.int64]
    """Where the transform leaves each frequency: at its number with the bits reversed."""

    @classmethod
    def of_size(cls, size: int) -> "Fourier":
        turns = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64).view(np.float32).reshape(size, 2)
        places = np.zeros(1, np.int64)
        while len(places) < size // 2:
            places = np.concatenate([2 * places, 2 * places + 1])
        return cls(turns, np.append(places, 0))


@kernel(inner=True)
def power_spectra(samples: Floats, fourier: Fourier, power: Floats) -> None:
    """From `samples` [size, LANES], which it overwrites, to `power` [size / 2 + 1, LANES]."""
    turns, places = fourier
    points = len(turns) // 2
    # Pairs of samples count as complex points, so that the transform is half as long.
    _transform(samples, turns)
    half = spread(0.5)
    for low in range(points // 2 + 1):
        high = points - low
        low_real, low_imaginary = _point(samples, places[low])
        high_real, high_imaginary = _point(samples, places[high])
        # The spectra of the even and of the odd samples, from which both frequencies follow.
        even_real = (low_real + high_real) * half
        even_imaginary = (low_imaginary - high_imaginary) * half
        odd = (low_imaginary + high_imaginary) * half, (high_real - low_real) * half
        odd_real, odd_imaginary = _turned(odd, _turn(turns, low))
        set_row(power, low, _squared(even_real + odd_real, even_imaginary + odd_imaginary))
        set_row(power, high, _squared(even_real - odd_real, even_imaginary - odd_imaginary))


@kernel(inner=True)
def _transform(values: Floats, turns: Floats) -> None:
    """Decimation in frequency, in place, two halvings at a time."""
    span = points = len(turns) // 2
    while span >= 4:
        quarter = span // 4
        pace = len(turns) // span
        for first in range(quarter):
            angle = first * pace
            once = _turn(turns, angle)
            twice = _turn(turns, 2 * angle)
            thrice = _turn(turns, 3 * angle)
            for a in range(first, points, span):
                b = a + quarter
                c = a + 2 * quarter
                d = a + 3 * quarter
                ac_real, ac_imaginary, ac_gap_real, ac_gap_imaginary = _sum_and_gap(values, a, c)
                bd_real, bd_imaginary, bd_gap_real, bd_gap_imaginary = _sum_and_gap(values, b, d)
                at_b = (ac_real - bd_real, ac_imaginary - bd_imaginary)
                at_c = (ac_gap_real + bd_gap_imaginary, ac_gap_imaginary - bd_gap_real)
                at_d = (ac_gap_real - bd_gap_imaginary, ac_gap_imaginary + bd_gap_real)
                if first:
                    at_b = _turned(at_b, twice)
                    at_c = _turned(at_c, once)
                    at_d = _turned(at_d, thrice)
                _set_point(values, a, (ac_real + bd_real, ac_imaginary + bd_imaginary))
                _set_point(values, b, at_b)
                _set_point(values, c, at_c)
                _set_point(values, d, at_d)
        span = quarter
    if span == 2:
        for a in range(0, points, 2):
            parts = _sum_and_gap(values, a, a + 1)
            _set_point(values, a, parts[:2])
            _set_point(values, a + 1, parts[2:])


@kernel(inner=True)
def _point(values: Floats, number: int) -> Complex:
    return row(values, 2 * number), row(values, 2 * number + 1)


@kernel(inner=True)
def _set_point(values: Floats, number: int, point: Complex) -> None:
    set_row(values, 2 * number, point[0])
    set_row(values, 2 * number + 1, point[1])


@kernel(inner=True)
def _sum_and_gap(values: Floats, first: int, second: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    one = _point(values, first)
    other = _point(values, second)
    return one[0] + other[0], one[1] + other[1], one[0] - other[0], one[1] - other[1]


@kernel(inner=True)
def _turn(turns: Floats, number: int) -> Complex:
    return spread(turns[np.uint64(number), 0]), spread(turns[np.uint64(number), 1])


@kernel(inner=True)
def _turned(point: Complex, turn: Complex) -> Complex:
    return point[0] * turn[0] - point[1] * turn[1], point[0] * turn[1] + point[1] * turn[0]


@kernel(inner=True)
def _squared(real: Lanes, imaginary: Lanes) -> Lanes:
    return real * real + imaginary * imaginary
