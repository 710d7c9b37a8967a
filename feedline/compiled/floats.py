"""Loads and stores float32 values in arrays of any stored type. Numba has no float16, so its bits travel as uint16."""

import math
import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from feedline.compat.numba import cpu_features
from feedline.compiled import Floats, kernel, llvm_function
from feedline.compiled.memory import stream_unfenced

PCM_SCALE = 32768
HALF_MAX = np.float32(65504)


def for_kernel(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.dtype == np.float16 else array


@llvm_function(types.float32(types.uint16))
def _widen_in_hardware(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@llvm_function(types.uint16(types.float32))
def _narrow_in_hardware(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))


@kernel()
def widen_in_software(bits: int) -> np.float32:
    """For finite values, which is all that shards hold."""
    exponent = (bits >> 10) & 31
    fraction = bits & 1023
    size = math.ldexp(1024.0 + fraction, exponent - 25) if exponent else math.ldexp(1.0 * fraction, -24)
    return np.float32(-size if bits & 0x8000 else size)


@kernel()
def narrow_in_software(value: float | np.float32) -> np.uint16:
    size = min(abs(float(value)), 65536.0)
    exponent = math.frexp(max(size, 2.0**-14))[1]
    # A fraction that rounds up to 2048 carries into the exponent, as it should.
    bits = ((exponent + 13) << 10) + int(np.rint(math.ldexp(size, 11 - exponent)))
    return np.uint16(bits | (0x8000 if math.copysign(1.0, value) < 0 else 0))


# Without the instruction LLVM calls a library function that may not be loaded, and the process aborts.
HALVES_IN_HARDWARE = "+f16c" in cpu_features() or platform.machine() in ("aarch64", "arm64")
_widen: Any = _widen_in_hardware if HALVES_IN_HARDWARE else widen_in_software
_narrow: Any = _narrow_in_hardware if HALVES_IN_HARDWARE else narrow_in_software

# In the kernels below, `isinstance` is decided at compile time and costs nothing.


@kernel(inner=True)
def to_float32(stored: Any, half: bool) -> np.float32:
    """A stored value as float32, unscaled. `half` says that uint16 stands for float16."""
    return np.float32(_widen(np.uint16(stored)) if isinstance(stored, np.uint16) and half else np.float32(stored))


@kernel(inner=True, counts_references=False)
def load(array: NDArray[Any], position: int) -> np.float32:
    """`array[position]` as float32: float16 bits are widened, and int16 samples scaled to ±1."""
    value = to_float32(array[position], True)
    return value * np.float32(1 / PCM_SCALE) if isinstance(array[position], np.int16) else value


@kernel(inner=True, counts_references=False)
def store(array: NDArray[Any], position: int, value: np.float32) -> None:
    """Set `array[position]`, which is float32 or float16 bits."""
    if isinstance(array[position], np.uint16):
        array[position] = _narrow(value)
    else:
        array[position] = value


@kernel(inner=True, counts_references=False)
def convert_row(values: Floats, target: NDArray[Any]) -> None:
    """Into a flat row of a batch, which is float32 or float16 bits. Call `fence` after the last one."""
    if target.itemsize == values.itemsize:
        stream_unfenced(values, target[: len(values)])
    else:
        copy_row(values, target)


@kernel(inner=True, counts_references=False)
def copy_row(values: Floats, target: NDArray[Any]) -> None:
    """The same, through the cache."""
    for position in range(len(values)):
        store(target, position, values[position])


@kernel(inner=True, counts_references=False)
def store_nearest(array: NDArray[Any], position: int, value: np.float32, half: bool) -> None:
    """Set `array[position]` to the nearest value of its type. `half` says that uint16 stands for float16."""
    if isinstance(array[position], np.float32):
        array[position] = value
    elif isinstance(array[position], np.uint16) and half:
        array[position] = _narrow(np.float32(min(max(value, -HALF_MAX), HALF_MAX)))
    else:
        array[position] = np.rint(value)
