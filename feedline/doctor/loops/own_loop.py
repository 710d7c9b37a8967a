"""A script's own loop, cut into the statements that get a batch and those that train on it."""

import ast
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from feedline.doctor import inputs
from feedline.doctor.loops import syntax
from feedline.doctor.loops.events import Event, Events
from feedline.doctor.loops.finder import RunningLoop
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.tensors import HOST, arrays, device_of, is_array
from feedline.doctor.user_code import callers, is_users, place
from feedline.errors import ConfigError

Batch = dict[str, Any]
"""The value of each name that the loop's input assigns."""

# Enough batches to see an update, when gradients are accumulated or some batches are skipped.
_MAX_PROBE_STEPS = 64
_MAX_COUNTER_VALUES = 3000
# An iterator that takes longer to make is made again only when it has run out.
_QUICK_SECONDS = 1.0


class Site(NamedTuple):
    """Where in the loop's body a gradient or an update happened."""

    event: Event
    statement: ast.stmt
    call_end: syntax.Position
    is_inline: bool
    """The statement calls the framework itself, and not through a function of the user's."""


class OwnLoop(ScriptLoop):
    """It runs the loop's statements in the loop's variables, while the script's own frame waits for good."""

    def __init__(self, loop: RunningLoop, events: Events, guard: WriteGuard) -> None:
        super().__init__(loop.syntax.where, events, guard)
        self.is_repeated = loop.is_repeated
        self.filename = loop.syntax.filename
        self.variables = _variables_of(loop.frame, with_caller=loop.syntax.is_comprehension)
        self.variables.update(syntax.HELPERS)
        self.module_variables = loop.frame.f_globals
        self.sites: list[Site] = []
        self.traced_seconds: list[float] = []
        """The time of each step in which the compiled step was traced again."""
        self._untraced_seconds: list[float] = []
        self._node = loop.syntax.node
        self._latest: Event | None = None
        self._counters: list[Batch] = []
        self._cached_steps = 0
        self._makers = self._iterator_makers(loop.syntax)
        self._slow_makers: set[str] = set()
        body = syntax.with_next_hoisted(self._node.body)
        self._set_input([])
        count = self._probe(body)
        # Clearing the gradients belongs to the step, wherever it stands.
        self._set_input([statement for statement in body[:count] if not _clears_gradients(statement)])
        self.step_statements = [*filter(_clears_gradients, body[:count]), *body[count:]]
        self.step_code = syntax.compile_statements(self.step_statements, self.filename)
        self._results = syntax.names_assigned(self.step_statements)

    @property
    def step_call(self) -> str:
        """The loop's line that computes the gradient."""
        return place(self.filename, self.sites[0].statement.lineno) if self.sites else self.where

    @property
    def untraced_seconds(self) -> float | None:
        return statistics.median(self._untraced_seconds) if self._untraced_seconds else None

    def batches(self) -> Generator[Batch, None, None]:
        records_counters = len(self._counters) < 2
        for batch in self._batches(self.variables):
            if records_counters and len(self._counters) < _MAX_COUNTER_VALUES:
                self._counters.append({name: value for name, value in batch.items() if type(value) is int})
            yield batch

    def gives_data(self, batch: Batch) -> bool:
        return not all(value is None or isinstance(value, int | float) for value in batch.values())

    def batches_for_a_thread(self) -> Iterator[Batch]:
        return self._batches(dict(self.variables))

    def take_step(self, batch: Batch) -> Any:
        self.variables.update(batch)
        self._latest = None
        started = time.perf_counter()
        with self.events.sent_to(self._remember), contextlib.suppress(SystemExit):
            exec(self.step_code, self.variables)
        latest = self._last_event()
        times = self.traced_seconds if latest and latest.traced else self._untraced_seconds
        times.append(time.perf_counter() - started)
        values = [latest and latest.result, *map(self.variables.get, self._results)]
        return [array for value in values if (array := _first_array(value)) is not None]

    def _remember(self, event: Event) -> None:
        if not (self._latest and self._latest.traced):
            self._latest = event

    def _last_event(self) -> Event | None:
        return self._latest

    def _repeating(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Counters such as the step's number go on, or `if step % 100 == 0` would hold in every step."""
        for batch in itertools.cycle(batches):
            self._cached_steps += 1
            values = self._counters[self._cached_steps % len(self._counters)]
            yield batch | {name: value for name, value in values.items() if self._counts(name)}

    def _counts(self, name: str) -> bool:
        """Not a batch's length or its number of rows, which must stay with its arrays."""
        first, *others = (each.get(name) for each in self._counters[:3])
        return first is not None and others == [first + 1, first + 2][: len(others)]

    def _set_input(self, statements: list[ast.stmt]) -> None:
        if isinstance(self._node, ast.For):
            statements = [syntax.assignment(self._node.target, "__item__", self._node), *statements]
        self._input_names = syntax.names_assigned(statements)
        self._input_code = syntax.compile_statements(statements, self.filename, is_input=True)

    def _batches(self, variables: dict[str, Any]) -> Generator[Batch, None, None]:
        self._renew_iterators(variables, self._makers.keys() - self._slow_makers)
        items = eval(self._header, variables) if isinstance(self._node, ast.For) else itertools.repeat(None)
        for variables["__item__"] in items:
            try:
                exec(self._input_code, variables)
            except syntax.SkipBatch:
                continue
            except (syntax.EndPass, StopIteration):
                break
            yield {name: variables[name] for name in sorted(self._input_names) if name in variables}
        self._renew_iterators(variables, set(self._slow_makers))

    @property
    def _header(self) -> CodeType:
        assert isinstance(self._node, ast.For)
        return compile(ast.Expression(self._node.iter), self.filename, "eval", dont_inherit=True)

    def _iterator_makers(self, loop: syntax.LoopSyntax) -> dict[str, CodeType]:
        """For each iterator that the loop reads, the statement that made it. Running that again starts a new pass."""
        reading: list[ast.AST] = [node for node in ast.walk(self._node) if syntax.is_next(node)]
        if isinstance(self._node, ast.For):
            reading.append(self._node.iter)
        makers = {}
        waiting = syntax.names_read(reading)
        seen = set(waiting)
        while waiting:
            name = waiting.pop()
            if not isinstance(self.variables.get(name), Iterator):
                continue
            if (statement := loop.assignment_of(name)) is None:
                self.input_kind = inputs.GENERATOR
                continue
            makers[name] = statement
            waiting |= syntax.names_read([statement]) - seen
            seen |= waiting
        in_order = sorted(makers, key=lambda name: makers[name].lineno)
        return {name: syntax.compile_statements([makers[name]], self.filename) for name in in_order}

    def _renew_iterators(self, variables: dict[str, Any], names: set[str]) -> None:
        for name in filter(names.__contains__, self._makers):
            started = time.perf_counter()
            exec(self._makers[name], variables)
            if time.perf_counter() - started > _QUICK_SECONDS:
                self._slow_makers.add(name)

    def _probe(self, body: list[ast.stmt]) -> int:
        """Runs a step one statement at a time, and returns how many of them, from the first on, get its batch."""
        is_model = set[ast.stmt]()
        probed = 0
        passes = itertools.chain.from_iterable(self._batches(self.variables) for _ in range(2))
        for probed, _ in enumerate(itertools.islice(passes, _MAX_PROBE_STEPS), 1):  # noqa: B007
            self._probe_step(body, is_model)
            wants_update = self.events.has_torch_optimizer and not any(site.event.is_update for site in self.sites)
            if (self.sites or not self.events.has_gradient) and not wants_update:
                break
        if not probed:
            cause = f"the loop at {self.where} gives no batch when it is started again"
            raise ConfigError(f"{cause}. Give it more than one, or call feedline.diagnose(step, data) in the script.")
        if self.sites:
            self.framework = self.sites[0].event.framework
        values = [_first_array(self.variables.get(name)) for name in syntax.names_assigned(body)]
        devices = [device_of(value) for value in values if value is not None]
        self.device = next((device for device in devices if device != HOST), HOST)
        is_model.update(site.statement for site in self.sites)
        return self._input_length(body, is_model)

    def _probe_step(self, body: list[ast.stmt], is_model: set[ast.stmt]) -> None:
        def record(event: Event) -> None:
            users = [frame for frame in callers() if is_users(frame.f_code.co_filename)]
            depth = next(number for number, frame in enumerate(users) if frame.f_code is code)
            self.sites.append(Site(event._replace(result=None), statement, syntax.end_of_call(users[depth]), not depth))

        for statement in body:
            code = syntax.compile_statements([statement], self.filename, is_input=True)
            try:
                with self.events.sent_to(record), self._guard.active():
                    exec(code, self.variables)
            except (syntax.SkipBatch, syntax.EndPass, StopIteration, SystemExit):
                return
            values = [self.variables.get(name) for name in syntax.names_assigned([statement])]
            if any(getattr(array, "grad_fn", None) is not None for array in arrays(values)):
                is_model.add(statement)

    def _input_length(self, body: list[ast.stmt], is_model: set[ast.stmt]) -> int:
        """The input ends with the last assignment before the model runs. It reads nothing that a step changes."""
        first = next((number for number, statement in enumerate(body) if statement in is_model), len(body))
        changed = {
            name for name in syntax.names_assigned(body[first:]) if _first_array(self.variables.get(name)) is not None
        }
        known = set(self._input_names)
        count = 0
        for number, statement in enumerate(body[:first], 1):
            if isinstance(statement, ast.With) or syntax.names_read([statement]) & (changed - known):
                break
            assigned = syntax.names_assigned([statement])
            # A counter, as in `step += 1`, must go on when the steps run on one batch.
            if isinstance(statement, ast.AugAssign) and not assigned & known:
                break
            known |= assigned
            has_data = any(_first_array(self.variables.get(name)) is not None for name in assigned)
            # With no gradient to show where the model starts, only `next` is surely input.
            if syntax.calls_next(statement) or (has_data and is_model):
                count = number
        return count


def _variables_of(frame: FrameType, *, with_caller: bool) -> dict[str, Any]:
    if with_caller and frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>" and frame.f_back:
        return _variables_of(frame.f_back, with_caller=False) | dict(frame.f_locals)
    # One dict for both, so that a lambda or a comprehension in the loop sees the function's variables.
    return frame.f_globals if frame.f_locals is frame.f_globals else frame.f_globals | dict(frame.f_locals)


def _clears_gradients(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="zero_grad"))):
            return True
    return False


def _first_array(value: Any) -> Any:
    if is_array(value):
        return value
    jax = sys.modules.get("jax")
    parts = jax.tree.leaves(value) if jax and isinstance(value, tuple | list | dict) else value
    return next(iter(arrays(parts[:4] if isinstance(parts, list) else parts)), None)
