"""How a tf.data dataset was built, stage by stage, so that it can be timed in parts and built another way."""

import inspect
import os
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline.doctor import channel
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.patching import patch, wrapped
from feedline.doctor.user_code import is_users, place

_STAGE = "_feedline_stage"
_NOT_STAGES = {"as_numpy_iterator", "cardinality", "fingerprint", "get_single_element", "options", "reduce", "save"}
_PARALLEL = ("map", "interleave")
_BATCHING = ("batch", "padded_batch", "ragged_batch")
_SECONDS_A_STAGE = 0.3
_MIN_BATCHES = 3
_MAX_FILL_SECONDS = 12


@dataclass(eq=False)
class Stage:
    name: str
    where: str
    dataset: Any = field(repr=False)
    parent: Any = field(default=None, repr=False)
    """The dataset whose method made this one."""
    method: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """By name, without the parent."""
    rebuilt: dict[int, Any] = field(default_factory=dict)

    @property
    def is_sequential(self) -> bool:
        return self.name in _PARALLEL and self.arguments.get("num_parallel_calls") is None


def record_stages(tf: Any) -> None:
    """From now on, every dataset that the user's code makes remembers how."""
    for name, member in vars(tf.data.Dataset).items():
        if name.startswith("_") or name in _NOT_STAGES:
            continue
        if isinstance(member, staticmethod):
            setattr(tf.data.Dataset, name, staticmethod(wrapped(member.__func__, _making_source)))
        elif inspect.isfunction(member):
            patch(tf.data.Dataset, name, _making_stage)
    for reader in (tf.data.TFRecordDataset, tf.data.TextLineDataset, tf.data.FixedLengthRecordDataset):
        patch(reader, "__init__", _making_reader)


def stages_of(dataset: Any) -> list[Stage]:
    """The first one first. It is empty for a dataset that a library made."""
    stage = getattr(dataset, _STAGE, None)
    return [*stages_of(stage.parent), stage] if stage else []


def with_parallel_calls(dataset: Any, calls: int) -> Any:
    """The same dataset, with `num_parallel_calls` for each stage that had none."""
    stage: Stage | None = getattr(dataset, _STAGE, None)
    if stage is None or stage.parent is None:
        return dataset
    if calls not in stage.rebuilt:
        parent = with_parallel_calls(stage.parent, calls)
        if parent is stage.parent and not stage.is_sequential:
            return dataset
        changed = {"num_parallel_calls": calls} if stage.is_sequential else {}
        stage.rebuilt[calls] = stage.method(parent, **stage.arguments | changed)
    return stage.rebuilt[calls]


def fill_caches(datasets: list[Any]) -> bool:
    """Whether there are any. Raises CheckSkipped if filling them would take too long."""
    caches = dict.fromkeys(stage for dataset in datasets for stage in stages_of(dataset) if stage.name == "cache")
    deadline = time.monotonic() + _MAX_FILL_SECONDS
    for stage in caches:
        for _ in stage.dataset.map(lambda *element: 0).batch(16):
            channel.progress()
            if time.monotonic() > deadline:
                raise CheckSkipped(f"the cache at {stage.where} takes too long to fill, so the first epoch was timed")
    return bool(caches)


def seconds_by_stage(dataset: Any) -> dict[Stage, float]:
    """What each stage adds to the time of a batch. Each is timed with all the stages before it."""
    stages = stages_of(dataset)
    added = {}
    before = 0.0
    for number, stage in enumerate(stages):
        elements = 1
        for later in stages[number + 1 :]:
            elements *= int(later.arguments["batch_size"]) if later.name in _BATCHING else 1
        # A shuffle first fills its buffer, which takes as long as the stages before it, and costs little itself.
        passes_on = stage.name in ("shuffle", "prefetch", "repeat", "take", "with_options")
        seconds = before if passes_on else _seconds_for(stage, elements)
        added[stage] = seconds - before
        before = seconds
    return added


def _seconds_for(stage: Stage, elements: int) -> float:
    dataset = _without_shuffles(stage.dataset)
    # Python would take longer to fetch single elements than most stages take to make them.
    batches = iter(dataset.map(lambda *element: 0).batch(elements))
    if next(batches, None) is None:
        return 0.0
    started = time.perf_counter()
    count = 0
    for count, _ in enumerate(batches, 1):
        channel.progress()
        if count >= _MIN_BATCHES and time.perf_counter() - started > _SECONDS_A_STAGE:
            break
    return (time.perf_counter() - started) / max(count, 1)


def _without_shuffles(dataset: Any) -> Any:
    stage: Stage | None = getattr(dataset, _STAGE, None)
    if stage is None or stage.parent is None:
        return dataset
    parent = _without_shuffles(stage.parent)
    if stage.name == "shuffle":
        return parent
    return dataset if parent is stage.parent else stage.method(parent, **stage.arguments)


def _users_call() -> str | None:
    """The line that called the wrapped function, if it is the user's and not inside a graph."""
    frame = sys._getframe(3)
    is_eager = sys.modules["tensorflow"].executing_eagerly()
    return place(frame.f_code.co_filename, frame.f_lineno) if is_eager and is_users(frame.f_code.co_filename) else None


def _making_source(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    dataset = function(*arguments, **named)
    if where := _users_call():
        setattr(dataset, _STAGE, Stage(function.__name__, where, dataset))
    return dataset


def _making_reader(constructor: Callable[..., Any], dataset: Any, /, *arguments: Any, **named: Any) -> None:
    constructor(dataset, *arguments, **named)
    if where := _users_call():
        setattr(dataset, _STAGE, Stage(type(dataset).__name__.removesuffix("V2"), where, dataset))


def _making_stage(method: Callable[..., Any], parent: Any, /, *arguments: Any, **named: Any) -> Any:
    where = _users_call()
    if not where:
        return method(parent, *arguments, **named)
    _, *given = inspect.signature(method).bind(parent, *arguments, **named).arguments.items()
    by_name = dict(given)
    if method.__name__ == "cache":
        by_name = _with_scratch_file(by_name)
    dataset = method(parent, **by_name)
    if dataset is not parent and isinstance(dataset, sys.modules["tensorflow"].data.Dataset):
        setattr(dataset, _STAGE, Stage(method.__name__, where, dataset, parent, method, by_name))
    return dataset


def _with_scratch_file(arguments: dict[str, Any]) -> dict[str, Any]:
    """A cache that is left half written keeps its lock file, which would stop the script's next run."""
    filename = arguments.get("filename")
    folder = channel.temporary_folder()
    if folder and filename and isinstance(filename, str) and not os.path.exists(f"{filename}.index"):
        return arguments | {"filename": str(folder / uuid.uuid4().hex)}
    return arguments
