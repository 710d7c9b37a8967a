"""The changes to a slow input that can be tried without changing its batches."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

from loky import cpu_count

from feedline.doctor import inputs
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.loaders import tf_stages
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.measurements import Measurements
from feedline.doctor.snapshot import attributes_set
from feedline.doctor.trials import Change, Outcome, best_of
from feedline.runtime.watch import watch

# Workers that wait for a disk or a network need no core of their own.
_MAX_WORKERS_WITH_FEW_CORES = 8
_PREFETCH = 4
_MIN_GAIN = 1.15
_ON_A_THREAD = f"Prefetch on a thread: feedline.watch(data, prefetch={_PREFETCH})."
_ADVICE = {
    inputs.TF_DATA: "End the dataset with .prefetch(tf.data.AUTOTUNE), and give each map num_parallel_calls.",
    inputs.DATA_LOADER: "Give the DataLoader more num_workers.",
    inputs.PY_DATASET: "Give the PyDataset more workers.",
    inputs.ARRAYS: "Hold the arrays in memory, contiguous and in the model's dtype.",
}


def best(measured: Measurements, *, sequential: bool) -> Outcome | None:
    tracker = measured.tracker
    if tracker.data_loaders:
        changes = list(_data_loader_changes(measured))
    elif tracker.datasets:
        changes = list(_dataset_changes(measured, overlaps=not sequential))
    else:
        changes = [_prefetch_on_a_thread(measured.loop)] if sequential else []
    if not changes:
        raise CheckSkipped("no setting of this input is left to try")
    return best_of(measured, changes, min_gain=_MIN_GAIN)


def usual_advice(measured: Measurements, *, sequential: bool) -> str:
    """For when no change was tried."""
    kind = measured.workload.input_kind
    if measured.loaders and (measured.loaders.data_loaders or measured.loaders.datasets):
        kind = inputs.DATA_LOADER if measured.loaders.data_loaders else inputs.TF_DATA
        if any(loader.num_workers >= cpu_count() for loader in measured.loaders.data_loaders):
            return "Make that work cheaper, or use a machine with more cores: the workers already have them all."
    return _ADVICE.get(kind, _ON_A_THREAD if sequential else "Spread the loading over several workers.")


def data_loader_change(measured: Measurements, **settings: Any) -> Change:
    prefix = measured.workload.loader_prefix if isinstance(measured.workload, ScriptLoop) else ""
    name = ", ".join(f"{prefix}{key}={value}" for key, value in settings.items())
    tracker = measured.tracker
    owner = "TrainingArguments" if prefix else f"the DataLoader at {tracker.made_at(tracker.data_loaders[0])}"
    return Change(name, f"Give {owner} {name}.", functools.partial(tracker.data_loaders_with, **settings))


def threads_change(count: int) -> Change:
    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        torch = sys.modules["torch"]
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    setting = f"torch.set_num_threads({count})"
    return Change(setting, f"Call {setting}.", apply)


def _both(first: Change, second: Change) -> Change:
    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        with first.apply(), second.apply():
            yield

    return Change(f"{first.name}, {second.name}", f"{first.fix} {second.fix}", apply)


def _data_loader_changes(measured: Measurements) -> Iterator[Change]:
    loader = measured.tracker.data_loaders[0]
    torch = sys.modules["torch"]
    # With few batches in an epoch, starting the workers each time would eat much of their gain.
    keep = {} if loader.persistent_workers else {"persistent_workers": True}
    counts = _useful_counts(measured, loader.num_workers)
    if isinstance(loader.dataset, torch.utils.data.IterableDataset) and loader.num_workers < 2:
        counts = [] if loader.num_workers else [1]
        measured.not_made["more workers"] = "each would repeat the IterableDataset's examples, unless it splits them"
    for count in counts:
        yield data_loader_change(measured, num_workers=count, **keep)
    threads = torch.get_num_threads()
    if counts and measured.input_computes and threads > 1 and (cores := cpu_count()) < counts[0] + threads:
        # Workers that compute would otherwise hold up the step's threads, which wait for one another.
        workers = min(counts[0], max(cores - 1, 1))
        if workers > loader.num_workers:
            yield _both(
                data_loader_change(measured, num_workers=workers, **keep), threads_change(max(cores - workers, 1))
            )
    if not torch.cuda.is_available():
        measured.not_made["pin_memory"] = "it matters only on a GPU"
    elif not loader.pin_memory:
        most = {"num_workers": counts[-1], **keep} if counts else {}
        yield data_loader_change(measured, **most, pin_memory=True)


def _useful_counts(measured: Measurements, now: int) -> list[int]:
    """As many workers as the cores can run, and then as many as would keep up if they only waited."""
    assert measured.input
    needed = 1.25 * max(now, 1) * measured.input.seconds / measured.step.seconds
    enough = 2 ** max(math.ceil(math.log2(needed)), 0)
    cores = cpu_count()
    counts = {
        min(enough, cores),
        min(enough, cores if measured.input_computes else max(cores, _MAX_WORKERS_WITH_FEW_CORES)),
    }
    return sorted(count for count in counts if count > now)


def _dataset_changes(measured: Measurements, *, overlaps: bool) -> Iterator[Change]:
    tracker = measured.tracker
    stages = tf_stages.stages_run(tracker.datasets[0])
    autotune = sys.modules["tensorflow"].data.AUTOTUNE
    prefetches = any(stage.name == "prefetch" for stage in stages[-3:])
    ending = "End the dataset with .prefetch(tf.data.AUTOTUNE)."

    def change(dataset: Any, calls: int | None) -> Any:
        dataset = tf_stages.rebuilt(dataset, calls=calls)
        return dataset if prefetches else dataset.prefetch(autotune)

    def applying(calls: int | None) -> Any:
        return functools.partial(tracker.datasets_with, functools.partial(change, calls=calls))

    if not prefetches and not overlaps:
        yield Change("prefetch", ending, applying(None))
    if not (sequential := [stage for stage in stages if stage.is_sequential]):
        return
    named = " and ".join(f"the {stage.name} at {stage.where}" for stage in sequential)
    beyond_cores = [count for count in _useful_counts(measured, 0) if count > cpu_count()]
    for calls, shown in {autotune: "tf.data.AUTOTUNE", **{count: str(count) for count in beyond_cores}}.items():
        setting = f"num_parallel_calls={shown}"
        fix = f"Give {named} {setting}." + ("" if prefetches else f" {ending}")
        yield Change(setting + ("" if prefetches else ", prefetch"), fix, applying(calls))


def _prefetch_on_a_thread(loop: ScriptLoop) -> Change:
    def read_ahead() -> Iterator[Any]:
        return iter(watch(loop.batches_for_a_thread(), prefetch=_PREFETCH))

    return Change("prefetch on a thread", _ON_A_THREAD, lambda: attributes_set(loop, read_ahead=read_ahead))
