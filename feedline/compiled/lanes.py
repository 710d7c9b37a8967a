"""Eight float32 values that a kernel treats as one number, for loops that LLVM does not vectorise by itself.

Multiplying and adding are never fused, so a result has the same bits on every processor.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from feedline.compiled import kernel
from feedline.compiled.floats import HALVES_IN_HARDWARE

LANES = 8
LANE_BYTES = 32
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_ROOT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
_FRACTION_BITS = 23


class Lanes(Protocol):
    def __add__(self, other: "Lanes") -> "Lanes": ...
    def __sub__(self, other: "Lanes") -> "Lanes": ...
    def __mul__(self, other: "Lanes") -> "Lanes": ...
    def __truediv__(self, other: "Lanes") -> "Lanes": ...


class _LanesType(types.Type):  # type: ignore[misc]
    pass


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


register_model(_LanesType)(_LanesModel)
_LANES = _LanesType("feedline_lanes")


def _each(number: int) -> Any:
    return ir.Constant(_INTEGERS, [number] * LANES)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _FLOATS.as_pointer())


def _row_instruction(typing_context: Any, array: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], arguments[1].type(LANES))
        return builder.load(_pointer(context, builder, array, arguments[0], offset), align=4)

    return _LANES(array, types.int64), generate


def _set_row_instruction(typing_context: Any, array: Any, number: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], arguments[1].type(LANES))
        builder.store(arguments[2], _pointer(context, builder, array, arguments[0], offset), align=4)

    return types.none(array, types.int64, _LANES), generate


def _stream_instruction(typing_context: Any, address: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        written = builder.store(arguments[1], builder.inttoptr(arguments[0], _FLOATS.as_pointer()), align=LANE_BYTES)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.none(types.int64, _LANES), generate


def _halves_instruction(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not HALVES_IN_HARDWARE:
            return ir.Constant(_FLOATS, ir.Undefined)
        halves = ir.VectorType(ir.HalfType(), LANES).as_pointer()
        return builder.fpext(builder.load(builder.inttoptr(arguments[0], halves), align=2), _FLOATS)

    return _LANES(types.int64), generate


def _spread_instruction(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _each(0))

    return _LANES(types.float32), generate


def _at_least_instruction(typing_context: Any, values: Any, floor: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), arguments[1], arguments[0])

    return _LANES(_LANES, _LANES), generate


def _split_instruction(typing_context: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INTEGERS)
        exponent = builder.ashr(builder.sub(bits, _each(_ROOT_HALF_BITS)), _each(_FRACTION_BITS))
        fraction = builder.bitcast(builder.sub(bits, builder.shl(exponent, _each(_FRACTION_BITS))), _FLOATS)
        return context.make_tuple(builder, signature.return_type, [fraction, builder.sitofp(exponent, _FLOATS)])

    return types.UniTuple(_LANES, 2)(_LANES), generate


def _transpose_instruction(typing_context: Any, source: Any, start: Any, target: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def rows(array_type: Any, array: Any, corner: Any) -> list[Any]:
            width = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
            first = builder.add(builder.mul(builder.extract_value(corner, 0), width), builder.extract_value(corner, 1))
            offsets = (builder.add(first, builder.mul(width, width.type(number))) for number in range(LANES))
            return [_pointer(context, builder, array_type, array, offset) for offset in offsets]

        square = [builder.load(pointer, align=4) for pointer in rows(source, *arguments[:2])]
        for size in (4, 2, 1):  # Swap the squares of this size that lie off the diagonal.
            upper = [lane + (LANES - size) * bool(lane & size) for lane in range(LANES)]
            masks = [ir.Constant(_INTEGERS, [lane + shift for lane in upper]) for shift in (0, size)]
            square = [
                builder.shuffle_vector(square[number & ~size], square[number | size], masks[bool(number & size)])
                for number in range(LANES)
            ]
        for values, pointer in zip(square, rows(target, *arguments[2:]), strict=True):
            builder.store(values, pointer, align=4)

    corner = types.UniTuple(types.int64, 2)
    return types.none(source, corner, target, corner), generate


row: Callable[[Any, int], Lanes] = intrinsic(_row_instruction)
"""(contiguous float32 array of LANES columns, number). Like the others, it checks no bounds."""
set_row: Callable[[Any, int, Lanes], None] = intrinsic(_set_row_instruction)
stream_to: Callable[[int, Lanes], None] = intrinsic(_stream_instruction)
"""(an address that is a multiple of LANE_BYTES, values): writes past the cache. Call `fence` after the last."""
halves_at: Callable[[int], Lanes] = intrinsic(_halves_instruction)
"""(address): widens float16 values. Only with HALVES_IN_HARDWARE."""
spread: Callable[[Any], Lanes] = intrinsic(_spread_instruction)
"""(a number): the same in every lane."""
at_least: Callable[[Lanes, Lanes], Lanes] = intrinsic(_at_least_instruction)
"""(values, floor). NaN stays NaN."""
transpose_square: Callable[[Any, tuple[int, int], Any, tuple[int, int]], None] = intrinsic(_transpose_instruction)
"""(source, corner, target, corner): LANES by LANES values, between contiguous arrays of two axes."""
_fraction_and_exponent: Callable[[Lanes], tuple[Lanes, Lanes]] = intrinsic(_split_instruction)


def _add_operator(symbol: Any, instruction: str) -> None:
    def define(typing_context: Any, left: Any, right: Any) -> Any:
        return _LANES(_LANES, _LANES), lambda context, builder, _, arguments: getattr(builder, instruction)(*arguments)

    apply = intrinsic(define)
    overload(symbol)(lambda left, right: (lambda left, right: apply(left, right)) if left == right == _LANES else None)


for _symbol, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _add_operator(_symbol, _name)


@kernel(inner=True)
def log(values: Lanes) -> Lanes:
    """Of positive, normal numbers. Infinity and NaN give NaN."""
    fraction, exponent = _fraction_and_exponent(values)
    # The fraction is within a factor of √2 of 1, where five terms of 2 artanh(ratio) fill a float32.
    ratio = (fraction - spread(1)) / (fraction + spread(1))
    square = ratio * ratio
    series = spread(2 / 5) + square * (spread(2 / 7) + square * spread(2 / 9))
    series = spread(2) + square * (spread(2 / 3) + square * series)
    return exponent * spread(np.log(2)) + ratio * series + values * spread(0)


@kernel(inner=True)
def zeros(rows: int, columns: int) -> Any:
    """float32, starting at a cache line: a row of lanes that lies across two is slow to load."""
    spare = np.zeros(rows * columns + 16, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)
