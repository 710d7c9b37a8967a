"""Raw memory inside kernels."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedline.compiled import kernel

LINE = 64
# Bytes that one call of `pick_bytes` writes.
PICKED = 16
_BYTE = ir.IntType(8)
_INT32 = ir.IntType(32)


def _pointer_instruction(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def _stream_line_instruction(typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        values = builder.load(builder.inttoptr(arguments[1], line), align=1)
        written = builder.store(values, builder.inttoptr(arguments[0], line), align=LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.none(types.int64, types.int64), generate


def _fence_instruction(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")

    return types.none(), generate


def _copy_instruction(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin = (builder.inttoptr(address, _BYTE.as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.none(types.int64, types.int64, types.int64), generate


def _prefetch_instruction(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for_reading = _INT32(0)
        keep_near = _INT32(3)
        is_data = _INT32(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE.as_pointer()), for_reading, keep_near, is_data])

    return types.none(types.int64), generate


def _pick_instruction(typing_context: Any, target: Any, source: Any, step: Any) -> Any:
    if not isinstance(step, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        span = PICKED * step.literal_value
        values = builder.load(builder.inttoptr(arguments[1], ir.VectorType(_BYTE, span).as_pointer()), align=1)
        lanes = ir.Constant(ir.VectorType(_INT32, PICKED), list(range(0, span, step.literal_value)))
        picked = builder.shuffle_vector(values, values, lanes)
        builder.store(picked, builder.inttoptr(arguments[0], picked.type.as_pointer()), align=1)

    return types.none(types.int64, types.int64, step), generate


copy_bytes = intrinsic(_copy_instruction)
"""(target address, source address, count)"""
pick_bytes = intrinsic(_pick_instruction)
"""(target address, source address, a constant step): copies every step-th of PICKED * step bytes, by shuffles."""
prefetch_line = intrinsic(_prefetch_instruction)
"""(address): starts fetching its cache line. Any address is safe."""
_pointer = intrinsic(_pointer_instruction)
stream_line = intrinsic(_stream_line_instruction)
"""(aligned target address, source address): copies a cache line past the cache. Call `fence` after the last."""
fence = intrinsic(_fence_instruction)


@kernel()
def array_at(address: int, length: int, like: NDArray[Any]) -> NDArray[Any]:
    """The memory at `address` as an array with the dtype of `like`."""
    array: NDArray[Any] = numba.carray(_pointer(address), length, like.dtype)
    return array


@kernel()
def address_of(array: NDArray[Any]) -> int:
    return int(np.int64(array.ctypes.data))


@kernel()
def stream_copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copy between contiguous arrays of one size, past the cache. An ordinary store first reads what it overwrites."""
    stream_unfenced(source, target)
    fence()  # Streamed stores are not ordered with the ones that publish the batch.


@kernel(inner=True)
def stream_unfenced(source: NDArray[Any], target: NDArray[Any]) -> None:
    start = address_of(target)
    origin = address_of(source)
    head = min(-start % LINE, target.nbytes)
    half = (target.nbytes - head) // (2 * LINE) * LINE
    copy_bytes(start, origin, head)
    # Both halves at once: the processor's read-ahead stalls at every page end, and one half covers for the other.
    for position in range(head, head + half, LINE):
        stream_line(start + position, origin + position)
        stream_line(start + position + half, origin + position + half)
    done = head + 2 * half
    copy_bytes(start + done, origin + done, target.nbytes - done)
