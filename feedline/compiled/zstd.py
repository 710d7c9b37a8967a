"""Decompresses Zstandard frames inside kernels. `Zstd` holds addresses, which unlike ctypes functions can be cached."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from feedline.compiled import kernel, llvm_function
from feedline.compiled.memory import address_of

Bytes = NDArray[np.uint8]

_WORD = ir.IntType(64)


class Zstd(NamedTuple):
    """As `compat.zstd.decoder_addresses` gives them."""

    create: int
    decompress: int
    free: int


def _call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Pointers and sizes all travel as 64-bit words."""
    function = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@llvm_function(types.int64(types.int64))
def new_context(builder: Any, create: Any) -> Any:
    return _call(builder, create)


@llvm_function(types.int64(types.int64, types.int64))
def free_context(builder: Any, free: Any, context: Any) -> Any:
    return _call(builder, free, context)


@llvm_function(types.int64(*[types.int64] * 6))
def _decompress(builder: Any, function: Any, context: Any, target: Any, room: Any, source: Any, size: Any) -> Any:
    return _call(builder, function, context, target, room, source, size)


@kernel(inner=True)
def decompress(zstd: Zstd, context: int, frame: Bytes, target: Bytes) -> int:
    """Returns the number of bytes written. It is negative if the frame is damaged, or too long for `target`."""
    if not context or not len(frame):
        return -1
    return int(_decompress(zstd.decompress, context, address_of(target), len(target), address_of(frame), len(frame)))
