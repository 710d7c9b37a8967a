"""Raw memory inside kernels."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedline.compiled import kernel

_LINE = 64


def _pointer_instruction(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def _stream_line_instruction(typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        values = builder.load(builder.inttoptr(arguments[1], line), align=1)
        written = builder.store(values, builder.inttoptr(arguments[0], line), align=_LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.none(types.int64, types.int64), generate


def _fence_instruction(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")

    return types.none(), generate


_pointer = intrinsic(_pointer_instruction)
_stream_line = intrinsic(_stream_line_instruction)
_fence = intrinsic(_fence_instruction)


@kernel()
def array_at(address: int, like: NDArray[Any]) -> NDArray[Any]:
    """The memory at `address` as an array with the length and dtype of `like`."""
    array: NDArray[Any] = numba.carray(_pointer(address), len(like), like.dtype)
    return array


@kernel()
def stream_copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copy between contiguous arrays of one size, past the cache. An ordinary store first reads what it overwrites."""
    source_bytes, target_bytes = source.view(np.uint8), target.view(np.uint8)
    start, origin = int(np.int64(target.ctypes.data)), int(np.int64(source.ctypes.data))
    head = min(-start % _LINE, target.nbytes)
    half = (target.nbytes - head) // (2 * _LINE) * _LINE
    for position in range(head):
        target_bytes[position] = source_bytes[position]
    # Both halves at once: the processor's read-ahead stalls at every page end, and one half covers for the other.
    for position in range(head, head + half, _LINE):
        _stream_line(start + position, origin + position)
        _stream_line(start + position + half, origin + position + half)
    for position in range(head + 2 * half, target.nbytes):
        target_bytes[position] = source_bytes[position]
    _fence()  # Streamed stores are not ordered with the ones that publish the batch.
