"""A power function without branches or calls, so that LLVM vectorises the loop around it. libm's is 20 times slower."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from feedline.compiled import kernel, llvm_function, simd

_ROOT_HALF_BITS = np.int32(simd.ROOT_HALF_BITS)
_FRACTION_BITS = np.int32(simd.FRACTION_BITS)
_SMALLEST = np.float32(2.0**-126)
# log2(x) = 2 artanh((x - 1) / (x + 1)) / ln 2, and 2^x = exp(x ln 2). These are their Taylor series.
_LOG = tuple(np.float32(2 / np.log(2) / power) for power in (1, 3, 5, 7))
_EXP = tuple(np.float32(np.log(2) ** power / factorial) for power, factorial in enumerate((1, 1, 2, 6, 24, 120, 720)))


@llvm_function(types.int32(types.float32))
def _bits_of(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.IntType(32))


@llvm_function(types.float32(types.int32))
def _from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@kernel(inline="always")
def unit_power(base: np.float32, exponent: np.float32) -> np.float32:
    """For a base from 0 to 1 and an exponent above 0, to within 1e-6."""
    bits = _bits_of(base)
    twos = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> _FRACTION_BITS)
    fraction = _from_bits(np.int32(bits - (twos << _FRACTION_BITS)))  # Within a factor of √2 of 1.
    ratio = (fraction - np.float32(1)) / (fraction + np.float32(1))
    square = ratio * ratio
    logarithm = np.float32(twos) + ratio * (_LOG[0] + square * (_LOG[1] + square * (_LOG[2] + square * _LOG[3])))

    # Smaller results would soon be denormal, which is slow.
    power = logarithm * exponent
    power = power if power > np.float32(-60) else np.float32(-60)
    whole = np.rint(power)
    rest = power - whole
    series = _EXP[3] + rest * (_EXP[4] + rest * (_EXP[5] + rest * _EXP[6]))
    series = _EXP[0] + rest * (_EXP[1] + rest * (_EXP[2] + rest * series))
    result = _from_bits(np.int32(_bits_of(series) + (np.int32(whole) << _FRACTION_BITS)))
    return np.float32(result if base >= _SMALLEST else np.float32(0))
