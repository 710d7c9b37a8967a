"""`cpu-fallback`: the weights, or some operations of the step, are on the CPU beside an accelerator."""

import re
from collections import Counter
from typing import Any

from feedline.doctor.checks.accelerator import sees_gpu
from feedline.doctor.findings import CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements

_HEAVY = re.compile(r"Conv|MatMul|Einsum|Pool|CudnnRNN|BatchNorm")
_TRIVIAL = re.compile(r"_(Host)?(Send|Recv)|_(Device)?(Arg|Retval)|Const|Identity|Shape|Size|Rank|NoOp|ReadVariable")
_LARGE = 100_000
_MAX_NAMED = 6
_TRACE_SECONDS = 4


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    if not workload.on_accelerator:
        if not sees_gpu(workload.backend):
            raise CheckSkipped("there is no accelerator to fall back from")
        evidence = f"{workload.backend} sees a GPU, but the model's weights are on the CPU."
        yield measured.step.seconds, evidence, "Build the model outside any CPU device scope."
    # Only TensorFlow moves single operations to the host silently, and not under XLA.
    elif workload.backend == "tensorflow" and not workload.uses_xla:
        measured.require_time(_TRACE_SECONDS + measured.step.seconds)
        if counts := _host_operations(measured):
            ranked = sorted(counts, key=lambda op: (not _HEAVY.search(op), -counts[op]))[:_MAX_NAMED]
            named = ", ".join(op if counts[op] == 1 else f"{counts[op]} of {op}" for op in ranked)
            yield (
                measured.step.seconds,
                f"The weights are on {workload.device}, but part of the step runs on the CPU: {named}.",
                "Look for a tf.device scope or an operation with no GPU kernel, in the layers and in the optimiser and "
                "its gradient clipping. compile(jit_compile=True) keeps the whole step on one device, or says why not.",
            )


def _host_operations(measured: Measurements) -> Counter[str]:
    """Operations that are heavy, large, or as big as a kernel of the model. Counters and checks belong on the host."""
    from feedline.compat.tensorflow import placed_nodes

    step = measured.keras.step_function()
    operations = {op.name: op for op in step.get_concrete_function(measured.cached[0]).graph.get_operations()}
    nodes = placed_nodes(step, measured.cached[0])
    if not nodes:
        raise CheckSkipped("TensorFlow did not say where the step ran")
    kernels = {tuple(weight.shape) for weight in measured.keras.model.trainable_weights if len(weight.shape) > 1}

    def is_big(tensor: Any) -> bool:
        known = tensor.dtype.is_floating and tensor.shape.is_fully_defined()
        return bool(known and (tuple(tensor.shape) in kernels or tensor.shape.num_elements() >= _LARGE))

    counts = Counter[str]()
    for node in nodes:
        if node.device.endswith("CPU:0") and not _TRIVIAL.match(node.op):
            source = operations.get(node.name)
            if _HEAVY.search(node.op) or (source is not None and any(map(is_big, source.inputs))):
                counts[re.sub(r"^_(MklNative|Mkl)?(Fused)?", "", node.op)] += 1
    return counts
