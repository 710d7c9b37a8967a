"""What the compiled kernels share. Numba's cache does not notice edits here: delete `__pycache__` after one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedline.compat.numba import array_fields, private_options

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]


def kernel(
    *, release_gil: bool = False, inner: bool = False, counts_references: bool = True, **options: Any
) -> Callable[[FunctionT], FunctionT]:
    """Compile on first use and cache on disk.

    Only long kernels should release the GIL: beside a busy thread, getting it back takes up to 5 ms.
    An `inner` kernel compiles faster, but only other kernels may call it.
    One that allocates nothing may turn `counts_references` off: each count takes a lock, which stalls streamed writes.
    """
    options |= private_options(python_wrapper=not inner, counts_references=counts_references)
    njit = functools.partial(numba.njit, nogil=release_gil, error_model="numpy", **options)

    def decorate(function: FunctionT) -> FunctionT:
        try:
            return cast(FunctionT, njit(cache=True)(function))
        except RuntimeError:  # No folder is writable, as in a read-only container.
            return cast(FunctionT, njit()(function))

    return decorate


def llvm_function(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that emits LLVM instructions callable from kernels, with this numba signature.

    The function gets an llvmlite builder and then the arguments as LLVM values; a kernel passes only the arguments.
    An array arrives as an object with `data` and `shape`.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            values = [
                array_fields(context, builder, kind, value) if isinstance(kind, numba.types.Array) else value
                for kind, value in zip(signature.args, arguments, strict=True)
            ]
            return emit(builder, *values)

        # Numba reads the number of arguments from the wrapped function.
        return cast(Callable[..., Any], intrinsic(functools.wraps(emit)(lambda *_: (signature, generate))))

    return decorate
