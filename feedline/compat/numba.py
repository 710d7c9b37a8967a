"""The parts of numba that it does not document as public."""

from typing import Any

from numba import types
from numba.core.registry import cpu_target

CFunction = types.ExternalFunction
"""`CFunction(name, signature)` lets a kernel call the C library. Unlike a ctypes function, it can be cached."""


def private_options(*, python_wrapper: bool, counts_references: bool) -> dict[str, bool]:
    """Options for `numba.njit`. Each wrapper that is left out shortens compilation."""
    return {"no_cfunc_wrapper": True, "no_cpython_wrapper": not python_wrapper, "_nrt": counts_references}


def cpu_features() -> str:
    """The features that numba compiles for, as in "+avx2,-avx512f". `NUMBA_CPU_FEATURES` overrides the processor's."""
    return str(cpu_target.target_context.codegen().magic_tuple()[2])


def array_fields(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """An array argument of an intrinsic, as an object whose `data` and `shape` are LLVM values."""
    return context.make_array(array_type)(context, builder, array)
