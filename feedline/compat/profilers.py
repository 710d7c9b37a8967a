"""The private names of torch, TensorFlow and JAX that it takes to see where a step's time goes.

Each is looked up only when it is used.
"""

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any
from unittest import mock

# The functions whose calls mark the phases of a step, by the end of their file's path and their qualified name.
_ROLES = {
    ("tensorflow/python/eager/backprop.py", "GradientTape.gradient"): "backward",
    ("tensorflow/python/eager/backprop.py", "_gradient_function"): "tf_gradient",
    ("tensorflow/python/eager/record.py", "record_operation"): "tf_record",
    ("tensorflow/python/ops/custom_gradient.py", "_eager_mode_decorator.<locals>.actual_grad_fn"): "tf_custom_gradient",
    ("tensorflow/python/eager/polymorphic_function/concrete_function.py", "ConcreteFunction._call_flat"): "tf_graph",
    ("jax/_src/interpreters/ad.py", "backward_pass"): "backward",
    ("jax/_src/interpreters/ad.py", "backward_pass3"): "backward",
    ("jax/_src/source_info_util.py", "UserContextManager.__init__"): "jax_equation",
    ("keras/src/optimizers/base_optimizer.py", "BaseOptimizer.apply"): "optimizer",
    ("keras/src/optimizers/base_optimizer.py", "BaseOptimizer.stateless_apply"): "optimizer",
}

KERAS_LOSS_SCOPE = "compile_loss"


def role_of(code: CodeType) -> str | None:
    path = code.co_filename.replace("\\", "/")
    return next((role for (end, name), role in _ROLES.items() if name == code.co_qualname and path.endswith(end)), None)


@contextlib.contextmanager
def after_tensorflow_operations(callback: Callable[[Any], None]) -> Iterator[None]:
    """Gives the callback the attributes of each operation that this thread runs eagerly."""
    from tensorflow.python.framework import op_callbacks

    def after(kind: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None:
            callback(attributes)

    op_callbacks.add_op_callback(after)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(after)


def forward_attributes(tf_gradient: FrameType) -> Any:
    """The very object that that callback got, for the operation whose gradient this frame computes."""
    return tf_gradient.f_locals.get("attr_tuple")


def custom_gradient_in(frame: FrameType | None) -> Any:
    """The user's gradient function, in a frame that records it on the tape or that calls it."""
    return frame and frame.f_locals.get("grad_fn")


def called_graph(tf_graph: FrameType) -> Any:
    return tf_graph.f_locals["self"].graph


def equation_source(jax_equation: FrameType) -> tuple[str, list[tuple[str, str, int]]]:
    """The name scopes of the equation that JAX is about to evaluate, and each function, file and line behind it."""
    traceback = jax_equation.f_locals.get("traceback")
    frames = [(each.function_name, each.file_name, each.line_num) for each in traceback.frames] if traceback else []
    return str(jax_equation.f_locals.get("name_stack") or ""), frames


def start_jax_profiler() -> Callable[[], bytes]:
    """Returns what stops it and gives its XSpace. The public way also converts that to JSON, which takes longer."""
    lib = importlib.import_module("jax._src.lib")
    profiler = getattr(lib, "_profiler", None) or lib.xla_client.profiler
    options = profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    return profiler.ProfilerSession(options).stop  # type: ignore[no-any-return]


def jax_programs(names: Collection[str]) -> Iterator[bytes]:
    """The `HloModuleProto` of each compiled program that has one of these names."""
    import jax

    for executable in jax.devices()[0].client.live_executables():
        for module in executable.hlo_modules():
            if module.name in names:
                yield module.as_serialized_hlo_module_proto()


def next_autograd_number() -> int:
    """Torch numbers the autograd nodes of each thread in the order in which the forward pass makes them."""
    import torch

    return int(torch.autograd._get_sequence_nr())


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


@contextlib.contextmanager
def around_torch_backward(context: Callable[[Any], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Runs each `backward` and `grad` inside this context, which is given the tensors that they start from."""
    import torch

    run = torch.autograd._engine_run_backward

    def run_inside(outputs: Any, *arguments: Any, **options: Any) -> Any:
        with context(outputs):
            return run(outputs, *arguments, **options)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run_inside):
        yield


def without_compile_wrapper(path: str) -> str:
    """A module's path, less the attribute in which `torch.compile` keeps the module that it was given."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")
