"""`worker-restarts`: a DataLoader starts its workers anew for every epoch, and its epochs are short."""

from feedline.doctor import inputs
from feedline.doctor.checks.input_fixes import data_loader_change
from feedline.doctor.findings import Cause, CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.doctor.trials import best_of
from feedline.utils.formatting import counted, duration

# Every loader with workers gains a little from keeping them.
_MIN_GAIN = 1.3


def check(measured: Measurements) -> CheckResults:
    tracker = measured.tracker
    loader = next((loader for loader in tracker.data_loaders if loader.num_workers), None)
    if loader is None:
        if measured.workload.input_kind == inputs.GENERATOR:
            raise CheckSkipped("the loop reads an iterator that the doctor cannot start again")
        return
    where = tracker.made_at(loader)
    is_made_anew = tracker.is_made_anew(loader)
    if (loader.persistent_workers and not is_made_anew) or not measured.loop.is_repeated:
        return
    if not (measured.together and measured.pass_length):
        raise CheckSkipped("the length of an epoch is not known")
    if not measured.epochs_start_slowly:
        return
    change = data_loader_change(measured, persistent_workers=True)
    if outcome := best_of(measured, [change], min_gain=_MIN_GAIN):
        measured.explained_wait_seconds += outcome.saved_seconds
        evidence = (
            f"The DataLoader starts {counted(loader.num_workers, 'worker')} for each epoch, which takes "
            f"{duration(outcome.saved_seconds * measured.pass_length)}, and an epoch has only "
            f"{counted(measured.pass_length, 'step')}."
        )
        fix = f"Make it once, before the first epoch. {change.fix}" if is_made_anew else change.fix
        yield Cause(outcome.saved_seconds, evidence, fix, where, outcome.gain, gain_measured=True)
