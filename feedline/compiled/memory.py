"""Raw memory inside kernels."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedline.compiled import kernel, llvm_function

# Bytes in a cache line.
LINE = 64
# Bytes that one call of `pick_bytes` writes.
PICKED = 16
_BYTE = ir.IntType(8)
_POINTER = _BYTE.as_pointer()
_INT32 = ir.IntType(32)


def emit_streamed_store(builder: Any, values: Any, address: Any, alignment: int) -> None:
    """Emit a non-temporal store, which writes to memory past the cache."""
    written = builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=alignment)
    written.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))


@llvm_function(types.none(types.int64, types.int64))
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy a cache line to an aligned address, past the cache. Call `fence` after the last write."""
    line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
    emit_streamed_store(builder, builder.load(builder.inttoptr(source, line), align=1), target, LINE)


@llvm_function(types.none())
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@llvm_function(types.none(types.int64, types.int64, types.int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    """`memcpy` between two addresses."""
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, count.type])
    volatile = ir.IntType(1)(0)
    builder.call(memcpy, [builder.inttoptr(target, _POINTER), builder.inttoptr(source, _POINTER), count, volatile])


@llvm_function(types.none(types.int64))
def prefetch_line(builder: Any, address: Any) -> None:
    """Start fetching the cache line of an address. Any address is safe."""
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _INT32, _INT32, _INT32])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    # The constants ask for a read, into the nearest cache, of data rather than instructions.
    builder.call(prefetch, [builder.inttoptr(address, _POINTER), _INT32(0), _INT32(3), _INT32(1)])


@llvm_function(types.voidptr(types.int64))
def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _POINTER)


def _define_pick_bytes(typing_context: Any, target: Any, source: Any, step: Any) -> Any:
    # The instructions depend on the value of `step`, so this cannot be an `llvm_function`.
    if not isinstance(step, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        span = PICKED * step.literal_value
        values = builder.load(builder.inttoptr(arguments[1], ir.VectorType(_BYTE, span).as_pointer()), align=1)
        positions = ir.Constant(ir.VectorType(_INT32, PICKED), list(range(0, span, step.literal_value)))
        picked = builder.shuffle_vector(values, values, positions)
        builder.store(picked, builder.inttoptr(arguments[0], picked.type.as_pointer()), align=1)

    return types.none(types.int64, types.int64, step), generate


pick_bytes = intrinsic(_define_pick_bytes)
"""(target address, source address, a constant n): copies every n-th of PICKED * n bytes, with SIMD shuffles."""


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
