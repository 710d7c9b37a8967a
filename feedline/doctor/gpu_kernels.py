"""Looks up TensorFlow's GPU kernels, which its Linux wheel lists even on a machine without a GPU."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from feedline.compat.tensorflow import default_attributes, registered_kernels

NONE_LISTED = "this build of TensorFlow has no GPU kernels to check against; the one for Linux on x86 has"

_GPU = "GPU"
_ANY_DEVICE = "DEFAULT"
_XLA = "XLA_GPU_JIT"


def lists_gpu_kernels() -> bool:
    """False for a build without CUDA, such as tensorflow-cpu."""
    return bool(_kernels().get(("MatMul", _GPU)))


def has_gpu_kernel(node: Any, *, xla: bool) -> bool:
    """Whether a GPU can run a `NodeDef` with its dtypes, alone or compiled by XLA."""
    attributes = default_attributes(node.op) | dict(node.attr)
    devices = [_XLA] if xla else [_GPU, _ANY_DEVICE]
    return any(_matches(kernel, attributes) for device in devices for kernel in _kernels().get((node.op, device), ()))


def gpu_holds_variable(dtype: Any) -> bool:
    """Whether a variable of that dtype is made on the GPU. Otherwise TensorFlow puts it on the host, in silence."""
    node = tf.compat.v1.NodeDef(op="VarHandleOp")
    node.attr["dtype"].type = dtype.as_datatype_enum
    return has_gpu_kernel(node, xla=False)


def dtypes_of(node: Any) -> tuple[str, ...]:
    """The names of the dtypes that a kernel for this node is chosen by."""
    numbers = [number for _, value in sorted(node.attr.items()) for number in _types_in(value)]
    return tuple(dict.fromkeys(tf.as_dtype(number).name for number in numbers))


@functools.cache
def _kernels() -> dict[tuple[str, str], list[Any]]:
    """By operation and device. One with a label is left out, since only a node that asks for it gets it."""
    kernels = defaultdict(list)
    for kernel in registered_kernels():
        if not kernel.label:
            kernels[kernel.op, kernel.device_type].append(kernel)
    return dict(kernels)


def _matches(kernel: Any, attributes: Mapping[str, Any]) -> bool:
    return all(_allows(each.allowed_values.list, attributes[each.name]) for each in kernel.constraint)


def _allows(allowed: Any, value: Any) -> bool:
    """Most constraints are on dtypes, but some are on a string, a number or a flag, such as the data format."""
    kind = value.WhichOneof("value")
    if kind in ("s", "i", "b"):
        return getattr(value, kind) in getattr(allowed, kind)
    return set(_types_in(value)) <= set(allowed.type)


def _types_in(value: Any) -> list[int]:
    return [value.type] if value.HasField("type") else list(value.list.type)
