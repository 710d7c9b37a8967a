"""The private names of torch, TensorFlow and JAX that it takes to see where a step's time goes.

Each is looked up only when it is used.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


def next_autograd_number() -> int:
    """Torch numbers the autograd nodes of each thread in the order in which the forward pass makes them."""
    import torch

    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


@contextlib.contextmanager
def around_torch_backward(context: Callable[[Any], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Runs each `backward` and `grad` inside this context, which is given the tensors that they start from."""
    import torch

    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_inside(outputs: Any, *arguments: Any, **options: Any) -> Any:
        with context(outputs):
            return run(outputs, *arguments, **options)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run_inside):
        yield


def without_compile_wrapper(path: str) -> str:
    """A module's path, less the attribute in which `torch.compile` keeps the module that it was given."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")
