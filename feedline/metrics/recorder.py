"""Writes a source's meters into a run folder while it runs. docs/meters.md describes the files."""

import atexit
import json
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from feedline.errors import ConfigError, os_errors_explained, warn
from feedline.metrics.gpus import read_gpus
from feedline.metrics.meters import Meters
from feedline.metrics.prometheus import prometheus_text
from feedline.metrics.trace import Trace
from feedline.plan.plan import Rank

RUN_VERSION = 1
LONGEST_WAITS = 5

# Intervals grow with the run, so that a short one has enough points and a long one a small file.
_SHORTEST_INTERVAL = 0.1
_LONGEST_INTERVAL = 10.0
_INTERVAL_FRACTION = 0.01
_TRACE_EVERY = 300.0
_EXAMPLES_NAMED = 8

_running: dict[Meters, "Recorder"] = {}


class Origin(NamedTuple):
    """What a recording can say of its batches. It must not refer to the loader, which would then never be dropped."""

    name: str
    rank: Rank
    padding: float | None = None
    examples_at: Callable[[int], list[dict[str, str]]] | None = None


class Recorder:
    """Runs until it is closed, or its `owner` is dropped."""

    def __init__(
        self, owner: object, meters: Meters, origin: Origin, folder: str | os.PathLike[str], name: str | None
    ) -> None:
        if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise ConfigError(f"record: the name {name!r} becomes a file name; use letters, digits, _, . and -")
        if meters.trace:
            raise ConfigError("record: this is being recorded already; call it once")
        self._meters = meters
        self._origin = origin
        self._folder = Path(folder).expanduser().absolute()
        self._name = (name or origin.name) + (f"-rank{origin.rank.number}" if origin.rank.world_size > 1 else "")
        with os_errors_explained(f"record to {self._folder}", "Give another folder."):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._append("")  # So that a folder that cannot be written fails now.
        self._previous = meters.read()
        self._longest = [0.0] * LONGEST_WAITS
        self._trace = Trace()
        meters.trace = self._trace
        self._stopping = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="feedline-record", daemon=True)
        self._thread.start()
        _running[meters] = self
        weakref.finalize(owner, self._stopping.set)  # The thread then writes the rest.

    def close(self) -> None:
        self._stopping.set()
        if self._process == os.getpid():
            self._thread.join()

    def _run(self) -> None:
        started = time.monotonic()
        traced = started
        warned = False
        stopping = False
        while not stopping:
            interval = (time.monotonic() - started) * _INTERVAL_FRACTION
            stopping = self._stopping.wait(min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))
            try:
                self._sample()
                if stopping or time.monotonic() - traced > _TRACE_EVERY:
                    traced = time.monotonic()
                    self._replace("trace.json", self._trace.json_chunks(self._name))
            except OSError as error:
                if not warned:
                    warned = True
                    warn(f"cannot record to {self._folder}: {error.strerror}. Training goes on; check the disk.")
        _running.pop(self._meters, None)

    def _sample(self) -> None:
        total = self._meters.read()
        latest = total.since(self._previous)
        if not total.steps or not latest.seconds:
            return
        waits, longest_step, unfinished = self._trace.waits.take(self._meters.clock())
        gpus = read_gpus()
        summary = latest.to_dict()
        line: dict[str, Any] = {
            "format_version": RUN_VERSION,
            "time": round(time.time(), 3),
            **{key: summary[key] for key in ("steps", "seconds", "wait_fraction", "queues")},
            "stages": {name: stage._asdict() for name, stage in latest.stages.items()},
            "longest_wait": {"seconds": waits.longest, "step": longest_step},
            "waits": {"steps": waits.steps, "seconds": waits.seconds, "unfinished_seconds": unfinished},
            "padding": self._origin.padding,
            "gpus": [gpu._asdict() for gpu in gpus],
        }
        if self._origin.rank.world_size > 1:
            line["world_size"] = self._origin.rank.world_size
        if self._origin.examples_at and waits.longest > self._longest[0]:
            self._longest = sorted([waits.longest, *self._longest[1:]])
            line["longest_wait"]["examples"] = self._origin.examples_at(longest_step)[:_EXAMPLES_NAMED]
        self._append(json.dumps(line) + "\n")
        self._previous = total
        self._replace("prom", [prometheus_text(self._name, total, latest, gpus)])

    def _replace(self, suffix: str, chunks: Iterable[str]) -> None:
        temporary = self._folder / f".{self._name}.{self._thread.native_id}"
        try:
            with temporary.open("w") as file:
                file.writelines(chunks)
            os.replace(temporary, self._folder / f"{self._name}.{suffix}")
        finally:
            temporary.unlink(missing_ok=True)

    def _append(self, text: str) -> None:
        with (self._folder / f"{self._name}.jsonl").open("ab+") as file:
            # A kill or a full disk may have left half a line.
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            file.write(text.encode())


def stop_recording(meters: Meters) -> None:
    """Writes the rest of the recording of these meters, if there is one."""
    if recorder := _running.get(meters):
        recorder.close()


@atexit.register
def _close_all() -> None:
    for recorder in list(_running.values()):
        recorder.close()
