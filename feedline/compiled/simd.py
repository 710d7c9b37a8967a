"""SIMD vectors of eight float32 values, for loops that LLVM does not vectorise by itself.

Vectors support `+`, `-`, `*` and `/`. Multiplying and adding are never fused, so a result has the same bits on every
processor. No function here checks bounds.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from feedline.compiled import kernel, llvm_function
from feedline.compiled.floats import HALVES_IN_HARDWARE
from feedline.compiled.memory import emit_streamed_store

VECTOR_SIZE = 8
VECTOR_BYTES = 32
Vector = Any
"""Exists only inside kernels."""

FLOATS = ir.VectorType(ir.FloatType(), VECTOR_SIZE)
INTEGERS = ir.VectorType(ir.IntType(32), VECTOR_SIZE)
ROOT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
FRACTION_BITS = 23


class _VectorType(types.Type):  # type: ignore[misc]
    pass


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))
VECTOR = _VectorType("feedline_vector")
_MATRIX = types.float32[:, ::1]
_CORNER = types.UniTuple(types.int64, 2)


def _define_operator(symbol: Any, emit: Any) -> None:
    type_callable(symbol)(lambda context: lambda left, right: VECTOR if left == right == VECTOR else None)
    lower_builtin(symbol, VECTOR, VECTOR)(lambda context, builder, signature, arguments: emit(builder, *arguments))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def _pointer(builder: Any, array: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [offset]), FLOATS.as_pointer())


@llvm_function(VECTOR(_MATRIX, types.int64))
def load_vector(builder: Any, array: Any, number: Any) -> Any:
    """The n-th vector of a contiguous array, which is its n-th row if it has VECTOR_SIZE columns."""
    return builder.load(_pointer(builder, array, builder.mul(number, number.type(VECTOR_SIZE))), align=4)


@llvm_function(types.none(_MATRIX, types.int64, VECTOR))
def store_vector(builder: Any, array: Any, number: Any, values: Any) -> None:
    builder.store(values, _pointer(builder, array, builder.mul(number, number.type(VECTOR_SIZE))), align=4)


@llvm_function(VECTOR(types.int64))
def load_at(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, FLOATS.as_pointer()), align=4)


@llvm_function(types.none(types.int64, VECTOR))
def store_at(builder: Any, address: Any, values: Any) -> None:
    builder.store(values, builder.inttoptr(address, FLOATS.as_pointer()), align=4)


@llvm_function(types.none(types.int64, VECTOR))
def stream_vector(builder: Any, address: Any, values: Any) -> None:
    """Write past the cache, to a multiple of VECTOR_BYTES. Call `fence` after the last write."""
    emit_streamed_store(builder, values, address, VECTOR_BYTES)


@llvm_function(VECTOR(types.int64))
def load_halves(builder: Any, address: Any) -> Any:
    """Load float16 values as float32. The result is undefined without HALVES_IN_HARDWARE."""
    if not HALVES_IN_HARDWARE:
        return FLOATS(ir.Undefined)
    halves = ir.VectorType(ir.HalfType(), VECTOR_SIZE).as_pointer()
    return builder.fpext(builder.load(builder.inttoptr(address, halves), align=2), FLOATS)


@llvm_function(VECTOR(types.float32))
def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(0))


@llvm_function(VECTOR(VECTOR, VECTOR))
def maximum(builder: Any, values: Any, floor: Any) -> Any:
    """NaN in `values` stays NaN."""
    return builder.select(builder.fcmp_ordered("<", values, floor), floor, values)


@llvm_function(VECTOR(VECTOR, VECTOR, VECTOR))
def clamp(builder: Any, values: Any, low: Any, high: Any) -> Any:
    values = builder.select(builder.fcmp_ordered(">", values, low), values, low)
    return builder.select(builder.fcmp_ordered("<", values, high), values, high)


def _call(builder: Any, name: str, values: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}.v{VECTOR_SIZE}f32", fnty=signature), [values])


@llvm_function(VECTOR(VECTOR))
def floor(builder: Any, values: Any) -> Any:
    return _call(builder, "floor", values)


@llvm_function(VECTOR(VECTOR))
def sqrt(builder: Any, values: Any) -> Any:
    return _call(builder, "sqrt", values)


@llvm_function(VECTOR())
def lane_numbers(builder: Any) -> Any:
    return FLOATS(list(map(float, range(VECTOR_SIZE))))


@llvm_function(types.none(_MATRIX, _CORNER, _MATRIX, _CORNER))
def transpose_square(builder: Any, source: Any, source_corner: Any, target: Any, target_corner: Any) -> None:
    """Copy a square of VECTOR_SIZE rows and columns, transposed. A corner is its first (row, column)."""

    def rows(array: Any, corner: Any) -> list[Any]:
        width = builder.extract_value(array.shape, 1)
        first = builder.add(builder.mul(builder.extract_value(corner, 0), width), builder.extract_value(corner, 1))
        offsets = (builder.add(first, builder.mul(width, width.type(number))) for number in range(VECTOR_SIZE))
        return [_pointer(builder, array, offset) for offset in offsets]

    square = [builder.load(pointer, align=4) for pointer in rows(source, source_corner)]
    for size in (4, 2, 1):  # Swap the squares of this size that lie off the diagonal.
        upper = [column + VECTOR_SIZE - size if column & size else column for column in range(VECTOR_SIZE)]
        masks = [INTEGERS([column + shift for column in upper]) for shift in (0, size)]
        square = [
            builder.shuffle_vector(square[number & ~size], square[number | size], masks[bool(number & size)])
            for number in range(VECTOR_SIZE)
        ]
    for values, pointer in zip(square, rows(target, target_corner), strict=True):
        builder.store(values, pointer, align=4)


@llvm_function(types.UniTuple(VECTOR, 2)(VECTOR))
def _fraction_and_exponent(builder: Any, values: Any) -> Any:
    """Like `frexp`, with a fraction that is within a factor of √2 of 1."""
    bits = builder.bitcast(values, INTEGERS)
    exponent = builder.ashr(builder.sub(bits, INTEGERS(ROOT_HALF_BITS)), INTEGERS(FRACTION_BITS))
    fraction = builder.bitcast(builder.sub(bits, builder.shl(exponent, INTEGERS(FRACTION_BITS))), FLOATS)
    pair = builder.insert_value(ir.ArrayType(FLOATS, 2)(ir.Undefined), fraction, 0)
    return builder.insert_value(pair, builder.sitofp(exponent, FLOATS), 1)


@kernel(inner=True)
def log(values: Vector) -> Vector:
    """The natural logarithm of positive, normal numbers. Infinity and NaN give NaN."""
    fraction, exponent = _fraction_and_exponent(values)
    # So near to 1, five terms of the series for 2 artanh(ratio) reach the precision of a float32.
    ratio = (fraction - broadcast(1)) / (fraction + broadcast(1))
    square = ratio * ratio
    series = broadcast(2 / 5) + square * (broadcast(2 / 7) + square * broadcast(2 / 9))
    series = broadcast(2) + square * (broadcast(2 / 3) + square * series)
    return exponent * broadcast(np.log(2)) + ratio * series + values * broadcast(0)


@llvm_function(VECTOR(VECTOR))
def _power_of_two(builder: Any, whole: Any) -> Any:
    return builder.bitcast(
        builder.shl(builder.add(builder.fptosi(whole, INTEGERS), INTEGERS(127)), INTEGERS(23)), FLOATS
    )


@kernel(inner=True)
def exp(values: Vector) -> Vector:
    """To within 1e-5 of the result, for values from -80 to 80. Others are taken as those limits."""
    values = clamp(values, broadcast(-80), broadcast(80))
    twos = floor(values * broadcast(1 / np.log(2)) + broadcast(0.5))
    rest = values - twos * broadcast(np.log(2))
    series = broadcast(1 / 6) + rest * (broadcast(1 / 24) + rest * broadcast(1 / 120))
    series = broadcast(1) + rest * (broadcast(1) + rest * (broadcast(1 / 2) + rest * series))
    return series * _power_of_two(twos)


@kernel(inner=True)
def aligned_zeros(rows: int, columns: int) -> Any:
    """float32 zeros that start at a cache line, since a vector that lies across two lines is slow to load."""
    padded = np.zeros(rows * columns + 16, np.float32)
    start = -np.int64(padded.ctypes.data) % 64 // 4
    return padded[start : start + rows * columns].reshape(rows, columns)
