"""Each test is named for the private name of numba that feedline/compat/numba.py relies on."""

import os

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.extending import intrinsic

from feedline.compat import numba as compat
from tests.support import python


def llvm_of(**options):
    function = numba.njit(**options)(lambda values: values[0])
    signature = (numba.float64[::1],)
    function.compile(signature)
    return function.inspect_llvm(signature)


def defines(code, name):
    return any(line.startswith("define") and name in line for line in code.splitlines())


def test_numba_has_no_cfunc_wrapper():
    assert defines(llvm_of(no_cfunc_wrapper=False), "@cfunc.")
    code = llvm_of(**compat.private_options(python_wrapper=True, counts_references=True))
    assert not defines(code, "@cfunc."), "numba no longer heeds no_cfunc_wrapper"


def test_numba_has_no_cpython_wrapper():
    assert defines(llvm_of(**compat.private_options(python_wrapper=True, counts_references=True)), "cpython")
    code = llvm_of(**compat.private_options(python_wrapper=False, counts_references=True))
    assert not defines(code, "cpython"), "numba no longer heeds no_cpython_wrapper"


def test_numba_has_nrt():
    def allocate():
        return len(np.empty(3))

    assert numba.njit(**compat.private_options(python_wrapper=True, counts_references=True))(allocate)() == 3
    # Only a function that counts references can allocate.
    with pytest.raises(numba.TypingError, match="empty"):
        numba.njit(**compat.private_options(python_wrapper=True, counts_references=False))(allocate)()


def test_numba_has_cpu_target_and_its_magic_tuple_names_the_features():
    program = "from feedline.compat.numba import cpu_features; print(cpu_features())"
    result = python("-c", program, env={**os.environ, "NUMBA_CPU_FEATURES": "-f16c"})
    assert result.stdout.strip() == "-f16c", f"numba's magic_tuple no longer gives the features: {result.stderr}"


def test_numba_has_external_function():
    getpid = compat.CFunction("getpid", numba.int32())
    assert numba.njit(lambda: getpid())() == os.getpid()


def test_numba_has_make_array_with_data_and_shape():
    @intrinsic
    def last(typing_context, array):
        def generate(context, builder, signature, arguments):
            fields = compat.array_fields(context, builder, array, arguments[0])
            position = builder.sub(builder.extract_value(fields.shape, 0), ir.IntType(64)(1))
            return builder.load(builder.gep(fields.data, [position]))

        return array.dtype(array), generate

    assert numba.njit(lambda values: last(values))(np.array([3.0, 5.0, 7.0])) == 7
