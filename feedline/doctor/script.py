"""Runs the user's script up to its first `fit` or `predict`, and diagnoses that call instead of making it."""

import inspect
import multiprocessing
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import wrapt

from feedline.doctor.diagnose import diagnose_workload, position_restored
from feedline.doctor.findings import Diagnosis, first_line
from feedline.errors import ConfigError, DataError, FeedlineError
from feedline.utils.formatting import printable

_DATA_OPTIONS = ("y", "sample_weight", "batch_size", "shuffle", "class_weight")
_OWN_LOOP = "Call feedline.diagnose(step, data) in it, with a function that takes one batch."


@dataclass
class ScriptRun:
    """The process ends inside the script's call, so that no `finally` or exit hook of the script saves a checkpoint."""

    script: Path
    show: Callable[[Diagnosis], None]
    fit_only: bool
    _diagnosing: bool = False
    _stdout: int = -1

    def run(self, arguments: Sequence[str]) -> NoReturn:
        if not self.script.is_file():
            cause = "is a folder" if self.script.is_dir() else "does not exist"
            raise ConfigError(f"{self.script} {cause}. Give the training script, and then its arguments.")
        if self.script.suffix == ".ipynb":
            raise ConfigError(f"{self.script} is a notebook. Call feedline.diagnose(model, data) in a cell of it.")
        # The script, native code and child processes all print to stderr, which leaves stdout to the result.
        self._stdout = os.dup(1)
        os.dup2(2, 1)
        # Not imported here, since the script may yet choose Keras's backend.
        wrapt.register_post_import_hook(self._hook_keras, "keras")
        wrapt.register_post_import_hook(self._hook_keras_2, "tf_keras")
        wrapt.register_post_import_hook(self._hook_torch, "torch")
        sys.argv = [str(self.script), *arguments]
        sys.path[0] = str(self.script.resolve().parent)
        try:
            runpy.run_path(str(self.script), run_name="__main__")
        except SystemExit as end:
            if end.code:
                self._fail(DataError(f"{self.script} exited with {end.code!r} before any fit. Check its arguments."))
        except Exception as error:
            self._fail(self._explained(error, "stopped before any fit"))
        self._fail(ConfigError(f"{self.script} ended without calling a Keras model's fit or predict. {_OWN_LOOP}"))

    def _hook_keras(self, keras: Any) -> None:
        for name in ("fit", "train_on_batch") if self.fit_only else ("fit", "train_on_batch", "predict"):
            wrapt.wrap_function_wrapper(keras.Model, name, self._intercept)
        for name in ("apply", "stateless_apply"):
            wrapt.wrap_function_wrapper(keras.optimizers.Optimizer, name, self._intercept_update)

    def _hook_keras_2(self, keras: Any) -> None:
        error = ConfigError(f"{self.script} uses Keras 2, and the doctor knows Keras 3. {_OWN_LOOP}")
        wrapt.wrap_function_wrapper(keras.Model, "fit", lambda *call: self._fail(error))

    def _hook_torch(self, torch: Any) -> None:
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(lambda *call: self._refuse_own_loop())

    def _intercept_update(self, wrapped: Any, owner: Any, arguments: Any, named: Any) -> Any:
        self._refuse_own_loop()
        return wrapped(*arguments, **named)

    def _refuse_own_loop(self) -> None:
        if not self._diagnosing:
            cause = "trains in a loop of its own, and was stopped at its first step"
            self._fail(ConfigError(f"{self.script} {cause}. {_OWN_LOOP}"))

    def _intercept(self, wrapped: Any, model: Any, arguments: Any, named: Any) -> Any:
        name = wrapped.__name__
        if self._diagnosing or (name != "predict" and not model.compiled):  # Keras explains the latter.
            return wrapped(*arguments, **named)
        call = inspect.signature(wrapped).bind(*arguments, **named)
        call.apply_defaults()
        self._diagnosing = True
        print(f"feedline doctor: measuring this {name}, for up to a minute", file=sys.stderr)
        try:
            diagnosis = self._diagnose(name, model, call.arguments)
        except KeyboardInterrupt:
            self._exit(130)
        except Exception as error:
            self._fail(self._explained(error, f"fails in {name}"))
        sys.stdout.flush()
        sys.stdout = open(self._stdout, "w", errors="backslashreplace")  # noqa: SIM115
        self.show(diagnosis)
        self._exit(0)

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
            return diagnose_workload(workload)

    def _explained(self, error: Exception, what: str) -> FeedlineError:
        if isinstance(error, FeedlineError):
            return error
        frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
        lines = [f", at line {frame.lineno}" for frame in frames if frame.filename == str(self.script)]
        cause = f"{what}{''.join(lines[-1:])}: {first_line(error).rstrip('.')}"
        return DataError(f"{self.script} {cause}. Run it with python to see the whole error.")

    def _fail(self, error: FeedlineError) -> NoReturn:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        self._exit(error.exit_status)

    def _exit(self, status: int) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        for worker in multiprocessing.active_children():
            worker.terminate()
        os._exit(status)
