"""Finds what could not run on a GPU in any traced TensorFlow function. It needs no GPU."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.doctor import gpu_kernels
from feedline.utils.formatting import counted

_MUST_COMPILE = "_XlaMustCompile"
# `tf.py_function` has a kernel for every device, which waits for the device and then calls Python on the host.
_PY_FUNCTION = "EagerPyFunc"
# Checks, logging and input. They belong on the host, where they hold up nothing.
_HOST_WORK = re.compile(r"Assert|Print(V2)?|StringFormat|Timestamp|.*(Summary|Iterator|Dataset|Optional).*")
# These compute nothing, and are placed with whatever uses them.
_PLUMBING = re.compile(r"Const|IdentityN?|NoOp|(Stateless)?(If|Case|While)|(Stateful)?PartitionedCall")


class Operation(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    xla: bool
    """Whether XLA would compile it. Without a kernel it then stops the step, and otherwise runs on the CPU."""

    def __str__(self) -> str:
        return f"{self.name} of {', '.join(self.dtypes)}" if self.dtypes else self.name


@dataclass(frozen=True)
class Rehearsal:
    xla: bool
    """Whether XLA would compile the whole step."""
    operations: Counter[Operation]
    without_kernel: list[Operation]
    variables: int
    host_variables: dict[str, str]
    """The dtype of each variable that TensorFlow would keep on the host, by name."""

    @property
    def problems(self) -> list[str]:
        effect = "where a step that XLA compiles cannot reach it" if self.xla else "so every step copies it"
        lines = [
            f"the {dtype} variable {name!r} would stay on the host, {effect}"
            for name, dtype in self.host_variables.items()
        ]
        for operation in self.without_kernel:
            if operation.xla:
                lines.append(f"XLA has no GPU kernel for {operation}, so the step would not compile")
            else:
                lines.append(f"{operation} has no GPU kernel, so it would run on the CPU")
        return lines

    def __str__(self) -> str:
        checked = f"{counted(self.operations.total(), 'operation')} and {counted(self.variables, 'variable')}"
        return "; ".join([f"{checked}, {'with' if self.xla else 'without'} XLA", *self.problems])


def inspect_step(step: Any, *, xla: bool = False, skip_host_work: bool = False) -> Rehearsal:
    """Checks a `ConcreteFunction`. With `xla` it is taken to be compiled, whether or not it asks for that itself.

    `skip_host_work` leaves out asserts, prints, summaries and iterators, with whatever is computed only for them.
    """
    xla = xla or _must_compile(step.function_def)
    library = {function.signature.name: function for function in step.graph.as_graph_def().library.function}
    operations = Counter[Operation]()
    without_kernel: dict[Operation, None] = {}
    for node, compiled in _nodes(step.function_def, library, xla=xla, skip_host_work=skip_host_work):
        operation = Operation(node.op, gpu_kernels.dtypes_of(node), compiled)
        operations[operation] += 1
        if skip_host_work and _PLUMBING.fullmatch(node.op):
            continue
        if node.op == _PY_FUNCTION or not gpu_kernels.has_gpu_kernel(node, xla=compiled):
            without_kernel[operation] = None
    host_variables = {
        variable.name.removesuffix(":0"): variable.dtype.name
        for variable in step.variables
        if not gpu_kernels.gpu_holds_variable(variable.dtype)
    }
    return Rehearsal(xla, operations, list(without_kernel), len(step.variables), host_variables)


def _nodes(function: Any, library: Mapping[str, Any], *, xla: bool, skip_host_work: bool) -> Iterator[tuple[Any, bool]]:
    """The nodes of a `FunctionDef` and of all its calls, branches and loops, each with whether XLA compiles it."""
    xla = xla or _must_compile(function)
    for node in _needed_nodes(function, skip_host_work=skip_host_work):
        if node.op in library:
            called = [node.op]
        else:
            yield node, xla
            called = [each.name for value in node.attr.values() for each in (value.func, *value.list.func)]
        for name in filter(library.__contains__, called):
            yield from _nodes(library[name], library, xla=xla or _must_compile(node), skip_host_work=skip_host_work)


def _must_compile(node_or_function: Any) -> bool:
    return _MUST_COMPILE in node_or_function.attr and node_or_function.attr[_MUST_COMPILE].b


def _needed_nodes(function: Any, *, skip_host_work: bool) -> list[Any]:
    """Those that a result or a side effect depends on. TensorFlow drops the others before it places any."""
    nodes = {node.name: node for node in function.node_def}
    skipped = {name for name, node in nodes.items() if skip_host_work and _HOST_WORK.fullmatch(node.op)}
    needed = set()
    waiting = [*function.ret.values(), *function.control_ret.values()]
    while waiting:
        name = waiting.pop().removeprefix("^").partition(":")[0]
        if name in nodes and name not in needed:
            needed.add(name)
            # A skipped node's control inputs are earlier side effects, which are needed in their own right.
            waiting += [each for each in nodes[name].input if name not in skipped or each.startswith("^")]
    return [node for name, node in nodes.items() if name in needed and name not in skipped]
