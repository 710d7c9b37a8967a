"""Loads and stores float32 values in arrays of any stored type. Numba has no float16, so its bits travel as uint16."""

import math
import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from feedline.compiled import kernel

PCM_SCALE = 32768
HALF_MAX = np.float32(65504)


def for_kernel(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.dtype == np.float16 else array


def _widen_instruction(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


def _narrow_instruction(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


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
_features = cpu_target.target_context.codegen().magic_tuple()[2]
HALVES_IN_HARDWARE = "+f16c" in _features or platform.machine() in ("aarch64", "arm64")
_widen = intrinsic(_widen_instruction) if HALVES_IN_HARDWARE else widen_in_software
_narrow = intrinsic(_narrow_instruction) if HALVES_IN_HARDWARE else narrow_in_software


def load(array: NDArray[Any], position: int) -> np.float32:
    """`array[position]` as float32: float16 bits are widened, and int16 samples scaled to ±1."""
    raise TypeError("load runs only inside a kernel")


def store(array: NDArray[Any], position: int, value: np.float32) -> None:
    """Set `array[position]`, which is float32 or float16 bits."""
    raise TypeError("store runs only inside a kernel")


def number_in(raw: Any, half: bool) -> np.float32:
    """A stored value as float32, unscaled. `half` says that uint16 stands for float16."""
    raise TypeError("number_in runs only inside a kernel")


def put_number(array: NDArray[Any], position: Any, value: np.float32, half: bool) -> None:
    """Set `array[position]` to the nearest value of its type. `half` says that uint16 stands for float16."""
    raise TypeError("put_number runs only inside a kernel")


def _compile_number_in(raw: Any, half: Any) -> Any:
    def either(raw: Any, half: Any) -> Any:
        return _widen(raw) if half else np.float32(raw)

    def plain(raw: Any, half: Any) -> Any:
        return np.float32(raw)

    return either if raw == types.uint16 else plain


def _compile_put_number(array: Any, position: Any, value: Any, half: Any) -> Any:
    def either(array: Any, position: Any, value: Any, half: Any) -> Any:
        array[position] = _narrow(min(max(value, -HALF_MAX), HALF_MAX)) if half else np.uint16(np.rint(value))

    def rounded(array: Any, position: Any, value: Any, half: Any) -> Any:
        array[position] = np.rint(value)

    def plain(array: Any, position: Any, value: Any, half: Any) -> Any:
        array[position] = value

    return {types.uint16: either, types.float32: plain}.get(array.dtype, rounded)


def _compile_load(array: Any, position: Any) -> Any:
    def from_half(array: Any, position: Any) -> Any:
        return _widen(array[position])

    def from_pcm(array: Any, position: Any) -> Any:
        return np.float32(array[position]) * np.float32(1 / PCM_SCALE)

    def from_float(array: Any, position: Any) -> Any:
        return array[position]

    return {types.uint16: from_half, types.int16: from_pcm, types.float32: from_float}[array.dtype]


def _compile_store(array: Any, position: Any, value: Any) -> Any:
    def to_half(array: Any, position: Any, value: Any) -> Any:
        array[position] = _narrow(value)

    def to_float(array: Any, position: Any, value: Any) -> Any:
        array[position] = value

    return {types.uint16: to_half, types.float32: to_float}[array.dtype]


overload(load)(_compile_load)
overload(store)(_compile_store)
overload(number_in)(_compile_number_in)
overload(put_number)(_compile_put_number)
