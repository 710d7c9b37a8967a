"""Runs the user's script until it starts to train, and diagnoses that training instead of letting it go on."""

import builtins
import functools
import inspect
import io
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from feedline.doctor import channel
from feedline.doctor.diagnose import diagnose_workload, position_restored
from feedline.doctor.findings import Diagnosis, first_line
from feedline.doctor.loaders.tracker import LoaderTracker
from feedline.doctor.loops.compiling import traced_step
from feedline.doctor.loops.events import Events
from feedline.doctor.loops.finder import HOW_TO_MARK, LoopFinder, RunningLoop, marked_loop
from feedline.doctor.loops.library_hooks import TrainerHooks, keep_schedules_going
from feedline.doctor.loops.own_loop import OwnLoop
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.user_code import users_line
from feedline.errors import ConfigError, DataError, FeedlineError

_DATA_OPTIONS = ("y", "sample_weight", "batch_size", "shuffle", "class_weight")
_OWN_LOOP = "Call feedline.diagnose(step, data) in it, with a function that takes one batch."


def main(folder: str, options: str, *argv: str) -> NoReturn:
    """The entry point of the process that the supervisor starts."""
    channel.connect(Path(folder))
    ScriptRun(Path(argv[0]), **json.loads(options)).run(argv)


@dataclass
class ScriptRun:
    """The process ends inside the script's call, so that no `finally` or exit hook of the script saves a checkpoint."""

    script: Path
    fit_only: bool
    loop: str | None
    _diagnosing: bool = False

    def __post_init__(self) -> None:
        # The name that the script's frames have. It stays right if the script changes the working directory.
        self._filename = str(self.script.absolute())
        self._events = Events()
        self._guard = WriteGuard()
        self._loaders = LoaderTracker()

    def run(self, argv: Sequence[str]) -> NoReturn:
        # Not imported here, since the script may yet choose Keras's backend.
        wrapt.register_post_import_hook(self._hook_keras, "keras")
        wrapt.register_post_import_hook(self._hook_keras_2, "tf_keras")
        # A Keras script may prepare its data for any time before its fit.
        wrapt.register_post_import_hook(lambda keras: channel.preparing(), "keras")
        try:
            self._watch_for_loops()
            self._run_as_main(argv)
        except BaseException as error:
            if channel.in_fork():  # A fork ends as it would under python.
                raise
            if not isinstance(error, SystemExit):
                self._fail(self._explained(error, "stopped before it trained"))
            if error.code:
                self._fail(
                    DataError(f"{self.script} exited with {error.code!r} before it trained. Check its arguments.")
                )
        if channel.in_fork():
            sys.exit()
        if self.loop:
            self._fail(ConfigError(f"{self.script} ended without entering the loop that --loop names. Check its line."))
        cause = "ended without calling a Keras model's fit or predict, and no training loop was found in it"
        self._fail(ConfigError(f"{self.script} {cause}. {HOW_TO_MARK}"))

    def _run_as_main(self, argv: Sequence[str]) -> None:
        """As `python script.py` does. runpy cannot give an absolute `__file__` with a relative `sys.argv[0]`."""
        sys.argv = list(argv)
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(self._filename))]
        loader = SourceFileLoader("__main__", self._filename)
        module = ModuleType("__main__")
        vars(module).update(__file__=self._filename, __loader__=loader, __cached__=None, __builtins__=builtins)
        sys.modules["__main__"] = module
        source = self.script.read_bytes()
        code = pkgutil.read_code(io.BytesIO(source))  # A .pyc file is a script too.
        exec(code or compile(source, self._filename, "exec", dont_inherit=True), vars(module))

    def _hook_keras(self, keras: Any) -> None:
        for name in ("fit", "train_on_batch") if self.fit_only else ("fit", "train_on_batch", "predict"):
            wrapt.wrap_function_wrapper(keras.Model, name, self._intercept)

    def _hook_keras_2(self, keras: Any) -> None:
        error = ConfigError(f"{self.script} uses Keras 2, and the doctor knows Keras 3. {_OWN_LOOP}")
        wrapt.wrap_function_wrapper(keras.Model, "fit", lambda *call: self._fail(error))

    def _watch_for_loops(self) -> None:
        self._events.install()
        self._loaders.install()
        trainers = TrainerHooks(self._events, self._guard, measure=self._measure_trainer, fail=self._fail)
        trainers.refuse_several_processes()
        finder = LoopFinder(
            self._events,
            training=self._guard.start,
            found=self._start_measuring,
            between_steps=self._measure_loop,
            fail=self._fail,
        )
        if self.loop:
            finder.watch_for(marked_loop(self.script, self.loop))
        else:
            trainers.install()
            finder.watch()

    def _start_measuring(self) -> None:
        self._diagnosing = True
        channel.progress()
        self._guard.start()
        self._loaders.allow_several_iterators()
        keep_schedules_going()
        print("feedline doctor: measuring this loop, for up to a minute", file=sys.stderr)

    def _measure_loop(self, loop: RunningLoop) -> NoReturn:
        def start() -> OwnLoop:
            own = OwnLoop(loop, self._events, self._guard)
            if own.framework == "tensorflow":
                own.traced_step = functools.partial(traced_step, own)
            return own

        self._measure(start)

    def _measure_trainer(self, start: Callable[[], ScriptLoop]) -> NoReturn:
        self._events.listen(None)
        self._start_measuring()
        self._measure(start)

    def _measure(self, start: Callable[[], ScriptLoop]) -> NoReturn:
        try:
            # Only the steps are kept from writing. The input may fill a cache, and the doctor has files of its own.
            with self._guard.active(False):
                diagnosis = diagnose_workload(start(), self._loaders)
        except BaseException as error:
            self._fail(self._explained(error, "fails in its training loop"))
        if lines := ", ".join(self._guard.lines):
            diagnosis.not_made["saving"] = f"no file was written for {lines}, so the time of that is not counted"
        channel.finish(diagnosis)

    def _intercept(self, wrapped: Any, model: Any, arguments: Any, named: Any) -> Any:
        name = wrapped.__name__
        if self._diagnosing or self.loop or (name != "predict" and not model.compiled):  # Keras explains the latter.
            return wrapped(*arguments, **named)
        call = inspect.signature(wrapped).bind(*arguments, **named)
        call.apply_defaults()
        self._diagnosing = True
        self._events.listen(None)
        channel.progress()
        print(f"feedline doctor: measuring this {name}, for up to a minute", file=sys.stderr)
        try:
            with self._guard.active(False):
                diagnosis = self._diagnose(name, model, call.arguments)
        except BaseException as error:
            self._fail(self._explained(error, f"fails in {name}"))
        channel.finish(diagnosis)

    def _diagnose(self, name: str, model: Any, call: dict[str, Any]) -> Diagnosis:
        from feedline.doctor.keras_workload import KerasWorkload

        options = {key: call[key] for key in _DATA_OPTIONS if key in call}
        if name == "train_on_batch":
            batch = tuple(part for part in (call["x"], call["y"], call["sample_weight"]) if part is not None)
            call = {"x": iter([batch])}
            options = {}
        with position_restored(call["x"]) as data:
            workload = KerasWorkload(model, data, training=name != "predict", **options)
            if name == "train_on_batch":
                workload.why_no_input = "train_on_batch shows only one batch; wrap the loop's input in feedline.watch"
            workload.where = users_line()
            return diagnose_workload(workload, self._loaders)

    def _explained(self, error: BaseException, what: str) -> FeedlineError:
        if isinstance(error, FeedlineError):
            return error
        frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
        lines = [f", at line {frame.lineno}" for frame in frames if frame.filename == self._filename]
        cause = f"{what}{''.join(lines[-1:])}: {first_line(error).rstrip('.')}"
        return DataError(f"{self.script} {cause}. Run it with python to see the whole error.")

    def _fail(self, error: FeedlineError) -> NoReturn:
        channel.fail(error)
