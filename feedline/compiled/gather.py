"""Loads scattered values into SIMD vectors.

They are loaded one by one, at offsets that lie in memory. On many processors that beats the gather instructions.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline.compiled import llvm_function
from feedline.compiled.simd import FLOATS, INTEGERS, VECTOR, VECTOR_SIZE

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


@llvm_function(types.none(types.int64, types.UniTuple(VECTOR, 3), types.UniTuple(types.int64, 3)))
def store_offsets(builder: Any, address: Any, voxels: Any, strides: Any) -> None:
    """Write the int32 offsets of voxels whose coordinates are whole numbers."""
    offsets = INTEGERS(0)
    for axis in range(3):
        stride = builder.trunc(builder.extract_value(strides, axis), _INT32)
        stride = builder.shuffle_vector(
            builder.insert_element(INTEGERS(0), stride, _INT32(0)), INTEGERS(0), INTEGERS(0)
        )
        offsets = builder.add(
            offsets, builder.mul(builder.fptosi(builder.extract_value(voxels, axis), INTEGERS), stride)
        )
    builder.store(offsets, builder.inttoptr(address, INTEGERS.as_pointer()), align=4)


def _emit_loads(builder: Any, values: Any, offsets: Any, itemsize: int, count: int) -> Any:
    """A vector of integers, each with the bits of `count` values in a row."""
    bits = 8 * itemsize * count
    element = {32: ir.FloatType(), 64: ir.DoubleType()}.get(bits, ir.IntType(bits))
    base = builder.inttoptr(values, ir.IntType(8 * itemsize).as_pointer())
    loaded = ir.VectorType(element, VECTOR_SIZE)(ir.Undefined)
    for lane in range(VECTOR_SIZE):
        offset = builder.load(builder.gep(builder.inttoptr(offsets, _INT32.as_pointer()), [_INT32(lane)]))
        pointer = builder.bitcast(builder.gep(base, [builder.sext(offset, _INT64)]), element.as_pointer())
        loaded = builder.insert_element(loaded, builder.load(pointer, align=1), _INT32(lane))
    if bits >= 32:  # Otherwise LLVM takes the pairs apart in scalar registers, which doubles the time.
        signature = ir.FunctionType(loaded.type, [loaded.type])
        name = f"llvm.arithmetic.fence.v{VECTOR_SIZE}f{bits}"
        loaded = builder.call(builder.module.declare_intrinsic(name, fnty=signature), [loaded])
    return builder.bitcast(loaded, ir.VectorType(ir.IntType(bits), VECTOR_SIZE))


def _emit_floats(builder: Any, bits: Any, dtype: Any, half: Any) -> Any:
    if dtype == types.float32:
        return builder.bitcast(bits, FLOATS)
    whole = builder.sext(bits, INTEGERS) if dtype.signed else builder.zext(bits, INTEGERS)
    if dtype != types.uint16:
        return builder.sitofp(whole, FLOATS)
    # No step makes a denormal float32, which TensorFlow's threads would flush to zero.
    size = builder.and_(whole, INTEGERS(0x7FFF))
    normal = builder.add(builder.shl(size, INTEGERS(13)), INTEGERS(112 << 23))  # The exponents' biases differ by 112.
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), FLOATS(2.0**-24)), INTEGERS)
    size = builder.select(builder.icmp_signed("<", size, INTEGERS(0x400)), tiny, normal)
    sign = builder.shl(builder.and_(whole, INTEGERS(0x8000)), INTEGERS(16))
    widened = builder.bitcast(builder.or_(size, sign), FLOATS)
    return builder.select(half, widened, builder.sitofp(whole, FLOATS))


def _define_gather(typing_context: Any, like: Any, values: Any, offsets: Any, half: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = _emit_loads(builder, arguments[1], arguments[2], like.dtype.bitwidth // 8, 1)
        return _emit_floats(builder, bits, like.dtype, arguments[3])

    return VECTOR(like, types.int64, types.int64, types.boolean), generate


def _define_gather_pairs(typing_context: Any, like: Any, values: Any, offsets: Any, half: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = _emit_loads(builder, arguments[1], arguments[2], like.dtype.bitwidth // 8, 2)
        both = builder.bitcast(pairs, ir.VectorType(ir.IntType(like.dtype.bitwidth), 2 * VECTOR_SIZE))
        ends = (builder.shuffle_vector(both, both, INTEGERS(list(range(end, 2 * VECTOR_SIZE, 2)))) for end in (0, 1))
        floats = [_emit_floats(builder, bits, like.dtype, arguments[3]) for bits in ends]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(VECTOR, 2)(like, types.int64, types.int64, types.boolean), generate


gather = intrinsic(_define_gather)
"""(an array of the dtype, the address of the values, that of int32 offsets, whether uint16 stands for float16)"""
gather_pairs = intrinsic(_define_gather_pairs)
"""Like `gather`, and also gives the values that follow, which come with the same loads."""
