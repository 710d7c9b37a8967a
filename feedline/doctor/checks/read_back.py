"""`read-back`: every step copies a value to the host, so that the device waits while Python prepares the next."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from feedline.doctor.findings import Cause, CheckResults, CheckSkipped, Finding
from feedline.doctor.measurements import Measurements
from feedline.doctor.patching import replaced, wrapped
from feedline.doctor.tensors import HOST, device_of
from feedline.doctor.timing import Stopwatch
from feedline.doctor.trials import Change, best_of
from feedline.doctor.user_code import is_users, place

_METHODS = ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__format__", "__repr__", "__str__")
_STEPS = 3
_MIN_GAIN = 1.1
_FIX = "Sum it on the device, as in `total += loss{}`, and read that every 50 steps or so."


def check(measured: Measurements) -> CheckResults:
    loop = measured.loop
    lines = lines_in_every_step(measured)
    if not lines:
        return
    others = f" So do {', '.join(lines[1:])}." if lines[1:] else ""
    evidence = f"This line reads a tensor back in every step, which waits for the device to finish.{others}"
    fix = _FIX.format(".detach()" if loop.framework == "torch" else "")
    if loop.device == HOST:
        measured.gpu_findings.append(
            Finding("read-back", 0.0, f"{evidence} That costs nothing on a CPU.", fix, lines[0])
        )
        return
    first_values: dict[tuple[str, str], Any] = {}

    def read_once(line: str, method: str, read: Callable[[], Any]) -> Any:
        if (line, method) not in first_values:
            first_values[line, method] = read()
        return first_values[line, method]

    change = Change("no read-back", fix, functools.partial(_intercepted, measured, read_once))
    if outcome := best_of(measured, [change], min_gain=_MIN_GAIN):
        yield Cause(outcome.saved_seconds, evidence, fix, lines[0], outcome.gain, gain_measured=True)


def lines_in_every_step(measured: Measurements) -> list[str]:
    if measured.read_backs is None:
        if measured.loop.framework is None:
            raise CheckSkipped("the loop computes no gradient in torch, TensorFlow or JAX")
        measured.require_time(_STEPS * measured.step.seconds)
        steps = Counter[str]()
        for _ in range(_STEPS):
            steps.update(_lines_in_one_step(measured))
        measured.read_backs = [line for line, count in steps.items() if count == _STEPS]
    return measured.read_backs


def _lines_in_one_step(measured: Measurements) -> list[str]:
    lines: dict[str, None] = {}

    def record(line: str, method: str, read: Callable[[], Any]) -> Any:
        lines[line] = None
        return read()

    with _intercepted(measured, record):
        measured.workload.run_cached(measured.cached, Stopwatch(0, min_steps=1, max_seconds=0))
    return list(lines)


@contextlib.contextmanager
def _intercepted(measured: Measurements, on_read: Callable[[str, str, Callable[[], Any]], Any]) -> Iterator[None]:
    loop = measured.loop

    def reading(original: Any, tensor: Any, /, *arguments: Any, **named: Any) -> Any:
        read = functools.partial(original, tensor, *arguments, **named)
        caller = sys._getframe(2)
        if loop.is_in_step and is_users(caller.f_code.co_filename) and device_of(tensor) == loop.device:
            return on_read(place(caller.f_code.co_filename, caller.f_lineno), original.__name__, read)
        return read()

    kind = _tensor_class(loop.framework)
    with contextlib.ExitStack() as stack:
        for name in filter(functools.partial(hasattr, kind), _METHODS):
            stack.enter_context(replaced(kind, name, wrapped(getattr(kind, name), reading)))
        yield


def _tensor_class(framework: str | None) -> type:
    module = sys.modules[framework or ""]
    return type((module.numpy if framework == "jax" else module).zeros(()))
