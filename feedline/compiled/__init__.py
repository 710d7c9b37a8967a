"""What the compiled kernels share. Numba's cache does not notice edits here: delete `__pycache__` after one."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def kernel(
    *, release_gil: bool = False, inner: bool = False, counts_references: bool = True, **options: Any
) -> Callable[[FunctionT], FunctionT]:
    """Compile on first use and cache on disk.

    Only long kernels should release the GIL: beside a busy thread, getting it back takes up to 5 ms.
    An `inner` kernel compiles faster, but only other kernels may call it.
    One that allocates nothing may turn `counts_references` off: each count takes a lock, which stalls streamed writes.
    """

    def compile_(function: FunctionT) -> FunctionT:
        settings = {"nogil": release_gil, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
        settings |= {"no_cpython_wrapper": inner, "_nrt": counts_references}
        try:
            return cast(FunctionT, numba.njit(cache=True, **settings)(function))
        except RuntimeError:  # No folder is writable, as in a read-only container.
            return cast(FunctionT, numba.njit(**settings)(function))

    return compile_
