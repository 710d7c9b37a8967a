"""CRC-32C inside kernels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from feedline.compat.numba import cpu_features
from feedline.compiled import kernel, llvm_function
from feedline.compiled.memory import LINE, array_at, copy_bytes, stream_line, stream_unfenced

_REFLECTED_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31
_ALL_BITS = 0xFFFFFFFF
_LIKE_BYTES = np.empty(0, np.uint8)


def _remainders_of_bytes() -> NDArray[np.int64]:
    remainders = np.arange(256, dtype=np.int64)
    for _ in range(8):
        remainders = (remainders >> 1) ^ ((remainders & 1) * _REFLECTED_POLYNOMIAL)
    return remainders


_REMAINDERS = _remainders_of_bytes()


def _powers_for_lines(count: int) -> NDArray[np.int64]:
    """Entry n is the polynomial x^(8 * LINE * n), by which n further cache lines multiply a remainder."""
    remainders = _REMAINDERS.tolist()
    powers = [_ONE]
    for _ in range(count):
        power = powers[-1]
        for _ in range(LINE):
            power = remainders[power & 0xFF] ^ (power >> 8)
        powers.append(power)
    return np.array(powers, np.int64)


_MOST_LINES_A_LANE = 342
_POWERS = _powers_for_lines(_MOST_LINES_A_LANE)


@llvm_function(types.uint32(types.int64, types.int64, types.int64))
def _call(builder: Any, function: Any, address: Any, size: Any) -> Any:
    signature = ir.FunctionType(ir.IntType(32), [address.type, size.type])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), [address, size])


@kernel()
def crc32c(function: int, address: int, size: int) -> int:
    """Of `size` bytes at `address`. `function` is what `compat.crc32c.crc32c_address` gives, and may be 0."""
    if function:
        return int(np.int64(_call(function, address, size)))
    remainder = _ALL_BITS
    for byte in array_at(address, size, _LIKE_BYTES):
        remainder = _REMAINDERS[(remainder ^ byte) & 0xFF] ^ (remainder >> 8)
    return remainder ^ _ALL_BITS


@llvm_function(types.int64(types.int64, types.int64))
def _add_line(builder: Any, remainder: Any, address: Any) -> Any:
    word = remainder.type
    step = builder.module.declare_intrinsic("llvm.x86.sse42.crc32.64.64", fnty=ir.FunctionType(word, [word, word]))
    for offset in range(0, LINE, 8):
        pointer = builder.inttoptr(builder.add(address, word(offset)), word.as_pointer())
        remainder = builder.call(step, [remainder, builder.load(pointer, align=1)])
    return remainder


@llvm_function(types.int64(types.int64, types.uint8))
def _add_byte(builder: Any, remainder: Any, byte: Any) -> Any:
    half = ir.IntType(32)
    step = builder.module.declare_intrinsic("llvm.x86.sse42.crc32.32.8", fnty=ir.FunctionType(half, [half, byte.type]))
    return builder.zext(builder.call(step, [builder.trunc(remainder, half), byte]), remainder.type)


@kernel(inner=True)
def _multiply(first: int, second: int) -> int:
    """Two polynomials, modulo that of CRC-32C. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= second & -((first >> bit) & 1)
        second = (second >> 1) ^ (_REFLECTED_POLYNOMIAL & -(second & 1))
    return product


@kernel(inner=True, counts_references=False)
def _copy_bytes_and_add(remainder: int, target: int, source: int, size: int) -> int:
    copy_bytes(target, source, size)
    rest = size % LINE
    for line in range(source, source + size - rest, LINE):
        remainder = _add_line(remainder, line)
    for byte in array_at(source + size - rest, rest, _LIKE_BYTES):
        remainder = _add_byte(remainder, byte)
    return remainder


@kernel()
def stream_while_checking(function: int, target: int, source: int, size: int) -> int:
    """With x86's CRC instruction, in the time that the copy waits for memory anyway.

    The instruction takes three cycles and can start every cycle, so three lanes of lines go side by side.
    """
    done = min(-target % LINE, size)
    remainder = _copy_bytes_and_add(_ALL_BITS, target, source, done)
    while size - done >= 3 * LINE:
        lines = min((size - done) // (3 * LINE), _MOST_LINES_A_LANE)
        lane = lines * LINE
        second = 0
        third = 0
        for at in range(done, done + lane, LINE):
            stream_line(target + at, source + at)
            stream_line(target + at + lane, source + at + lane)
            stream_line(target + at + 2 * lane, source + at + 2 * lane)
            remainder = _add_line(remainder, source + at)
            second = _add_line(second, source + at + lane)
            third = _add_line(third, source + at + 2 * lane)
        remainder = _multiply(_multiply(remainder, _POWERS[lines]) ^ second, _POWERS[lines]) ^ third
        done += 3 * lane
    return _copy_bytes_and_add(remainder, target + done, source + done, size - done) ^ _ALL_BITS


@kernel()
def stream_then_check(function: int, target: int, source: int, size: int) -> int:
    """For any processor. The copy leaves the source in the cache."""
    stream_unfenced(array_at(source, size, _LIKE_BYTES), array_at(target, size, _LIKE_BYTES))
    return crc32c(function, source, size)


HAS_CRC_INSTRUCTION = "+crc32" in cpu_features().split(",")
stream_with_crc32c = stream_while_checking if HAS_CRC_INSTRUCTION else stream_then_check
"""Copy `size` bytes past the cache, and return their CRC-32C. Call `fence` after the last copy."""
