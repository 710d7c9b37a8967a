"""`too-many-threads`: the threads of a step, or a loader's workers, outnumber the cores and wait for one another."""

import linecache
import sys

from loky import cpu_count

from feedline.doctor.checks.input_fixes import data_loader_change, threads_change
from feedline.doctor.findings import Cause, CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.doctor.trials import Change, best_of
from feedline.doctor.user_code import place
from feedline.utils.formatting import counted

_MIN_GAIN = 1.3
_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def check(measured: Measurements) -> CheckResults:
    tracker = measured.tracker
    cores = cpu_count()  # It knows a container's limit, which torch does not.
    has_cores = f"this process may use {counted(cores, 'core')}"
    torch = sys.modules.get("torch")
    if torch and (threads := torch.get_num_threads()) > cores:
        change = threads_change(cores)
        where = tracker.threads_set_at or _line_setting_variable()
        yield from _tried(measured, change, f"torch runs {threads} threads, and {has_cores}.", where)
    loader = next((loader for loader in tracker.data_loaders if loader.num_workers > cores), None)
    # Workers that mostly wait for a disk leave the step's own time as it is.
    if loader and measured.together and _own_seconds(measured) > _MIN_GAIN * measured.step.seconds:
        change = data_loader_change(measured, num_workers=cores)
        evidence = f"The DataLoader has {loader.num_workers} workers, and {has_cores}."
        yield from _tried(measured, change, evidence, tracker.made_at(loader))
    tf = sys.modules.get("tensorflow")
    if tf and (threads := tf.config.threading.get_intra_op_parallelism_threads()) > cores:
        cause = f"TensorFlow runs {threads} threads and {has_cores}, but that cannot be changed once it has started"
        raise CheckSkipped(f"{cause}; try set_intra_op_parallelism_threads({cores}) yourself")


def _own_seconds(measured: Measurements) -> float:
    assert measured.together
    return measured.together.seconds - (measured.together.fetch_seconds or 0.0)


def _tried(measured: Measurements, change: Change, evidence: str, where: str | None) -> CheckResults:
    if outcome := best_of(measured, [change], min_gain=_MIN_GAIN):
        yield Cause(outcome.saved_seconds, evidence, change.fix, where, outcome.gain, gain_measured=True)


def _line_setting_variable() -> str | None:
    script = sys.modules["__main__"].__file__ or ""
    lines = enumerate(linecache.getlines(script), 1)
    return next((place(script, number) for number, text in lines if any(name in text for name in _VARIABLES)), None)
