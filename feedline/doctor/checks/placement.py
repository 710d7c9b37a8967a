"""`cpu-fallback`"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from feedline.doctor.case import Case
from feedline.doctor.checks.accelerator import sees_gpu
from feedline.doctor.findings import NotMade

_HEAVY = re.compile(r"Conv|MatMul|Einsum|Pool|CudnnRNN|BatchNorm")
_PLUMBING = re.compile(r"_(Host)?(Send|Recv)|_(Device)?(Arg|Retval)|Const|Identity|Shape|Size|Rank|NoOp|ReadVariable")
_LARGE = 100_000
_MOST_NAMED = 6
_TRACE_SECONDS = 4


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    subject = case.keras
    import keras

    backend = keras.backend.backend()
    if not subject.on_accelerator:
        if not sees_gpu(backend):
            raise NotMade("there is no accelerator to fall back from")
        fix = "Build the model outside any CPU device scope."
        yield case.step.seconds, f"{backend} sees a GPU, but the model's weights are on the CPU.", fix
    # Only TensorFlow moves single operations to the host without a word, and not under XLA.
    elif backend == "tensorflow" and not subject.model.jit_compile:
        case.need(_TRACE_SECONDS + case.step.seconds)
        if strays := _on_the_host(case):
            ranked = sorted(strays, key=lambda op: (not _HEAVY.search(op), -strays[op]))[:_MOST_NAMED]
            named = ", ".join(op if strays[op] == 1 else f"{strays[op]} of {op}" for op in ranked)
            yield (
                case.step.seconds,
                f"The weights are on {subject.device}, but part of the step runs on the CPU: {named}.",
                "Look for a tf.device scope or an operation with no GPU kernel, in the layers and in the optimiser and "
                "its gradient clipping. compile(jit_compile=True) keeps the whole step on one device, or says why not.",
            )


def _on_the_host(case: Case) -> Counter[str]:
    """Operations that are heavy, large, or as big as a kernel of the model. Counters and checks belong on the host."""
    from feedline.compat.tensorflow import placed_nodes
    from feedline.doctor import tf_steps

    step = tf_steps.traced(case.keras)
    batch = case.cached[0]
    operations = {op.name: op for op in step.get_concrete_function(batch).graph.get_operations()}
    nodes = placed_nodes(step, batch)
    if not nodes:
        raise NotMade("TensorFlow did not say where the step ran")
    kernels = {tuple(weight.shape) for weight in case.keras.model.trainable_weights if len(weight.shape) > 1}

    def is_big(tensor: Any) -> bool:
        known = tensor.dtype.is_floating and tensor.shape.is_fully_defined()
        return bool(known and (tuple(tensor.shape) in kernels or tensor.shape.num_elements() >= _LARGE))

    strays = Counter[str]()
    for node in nodes:
        if node.device.endswith("CPU:0") and not _PLUMBING.match(node.op):
            source = operations.get(node.name)
            if _HEAVY.search(node.op) or (source is not None and any(map(is_big, source.inputs))):
                strays[re.sub(r"^_(MklNative|Mkl)?(Fused)?", "", node.op)] += 1
    return strays
