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
    writes_file: bool = False
    """It is a cache whose file is not complete."""
    full_cache: Any = field(default=None, repr=False)
    """For a cache that the doctor has filled, the dataset that reads it."""
    rebuilt: dict[tuple[int | None, bool], Any] = field(default_factory=dict, repr=False)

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


def stages_run(dataset: Any) -> list[Stage]:
    """Those that work in every epoch, which those before a full cache do not."""
    stages = stages_of(dataset)
    return stages[max((number for number, stage in enumerate(stages) if stage.full_cache is not None), default=0) :]


def rebuilt(dataset: Any, *, calls: int | None = None, shuffles: bool = True) -> Any:
    """The same dataset, with `calls` as the `num_parallel_calls` of each stage that had none.

    A cache that is not yet in its file is kept in memory instead, since only one iterator at a time may write the file.
    """
    stage: Stage | None = getattr(dataset, _STAGE, None)
    if stage is None or stage.parent is None:
        return dataset
    if stage.full_cache is not None:
        return stage.full_cache
    if (calls, shuffles) not in stage.rebuilt:
        parent = rebuilt(stage.parent, calls=calls, shuffles=shuffles)
        changed = {"num_parallel_calls": calls} if calls and stage.is_sequential else {}
        if stage.name == "shuffle" and not shuffles:
            dataset = parent
        elif parent is not stage.parent or changed or stage.writes_file:
            dataset = stage.method(
                parent, **stage.arguments | changed | ({"filename": ""} if stage.writes_file else {})
            )
        stage.rebuilt[calls, shuffles] = dataset
    return stage.rebuilt[calls, shuffles]


def fill_caches(datasets: list[Any]) -> bool:
    """Whether there are any. Raises CheckSkipped if filling them would take too long."""
    caches = dict.fromkeys(stage for dataset in datasets for stage in stages_of(dataset) if stage.name == "cache")
    deadline = time.monotonic() + _MAX_FILL_SECONDS
    for stage in caches:
        cache = rebuilt(stage.dataset)
        for _ in cache.map(lambda *element: 0).batch(16):
            channel.progress()
            if time.monotonic() > deadline:
                raise CheckSkipped(f"the cache at {stage.where} takes too long to fill, so the first epoch was timed")
        stage.full_cache = cache
    return bool(caches)


def seconds_by_stage(dataset: Any) -> dict[Stage, float]:
    """What each stage adds to the time of a batch. Each is timed with all the stages before it."""
    stages = stages_run(dataset)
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
    dataset = rebuilt(stage.dataset, shuffles=False)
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
    scratch_file = _scratch_file(by_name.get("filename")) if method.__name__ == "cache" else None
    if scratch_file:
        by_name["filename"] = scratch_file
    dataset = method(parent, **by_name)
    if dataset is not parent and isinstance(dataset, sys.modules["tensorflow"].data.Dataset):
        setattr(dataset, _STAGE, Stage(method.__name__, where, dataset, parent, method, by_name, bool(scratch_file)))
    return dataset


def _scratch_file(filename: Any) -> str | None:
    """Where a cache goes instead. A half-written one keeps its lock, which would stop the script's next run."""
    folder = channel.temporary_folder()
    is_unwritten = filename and isinstance(filename, str) and not os.path.exists(f"{filename}.index")
    return str(folder / uuid.uuid4().hex) if folder and is_unwritten else None
