"""Converts sources on several cores, in order, with a bounded amount in flight."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from typing import Any

import cloudpickle
import loky

from feedline.errors import BadFile, SetupError, warn
from feedline.preprocess.clock import StageClock
from feedline.preprocess.recipe import Converted, Recipe, Rejection, Source
from feedline.user_code import Dropped, TransformError

Outcome = Converted | Rejection | Dropped
Unit = list[Source]

_CHUNK_BYTES = 1_000_000
_CHUNK_UNITS = 64
# A process takes a second or two to start, in which this one converts about so much.
_BYTES_WORTH_A_PROCESS = 25_000_000
# Each worker has a core, so libraries must not start threads for all the others.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def units_of(sources: list[Source]) -> list[Unit]:
    units: dict[Hashable, Unit] = {}
    for source in sources:
        units.setdefault(source.unit, []).append(source)
    return list(units.values())


def convert_all(
    recipe: Recipe, units: list[Unit], workers: int | None, clock: StageClock
) -> Generator[list[Outcome], None, None]:
    """The outcomes of each unit in turn."""
    chunks = list(_chunks(units))
    worthwhile = sum(unit[0].size for unit in units) // _BYTES_WORTH_A_PROCESS
    workers = min(workers or min(loky.cpu_count(), worthwhile), len(chunks))
    if workers <= 1 or not _can_travel(recipe):
        yield from (_convert_unit(recipe, unit, clock) for unit in units)
        return

    # loky, because forking is unsafe once TensorFlow is loaded, and the standard library's other start methods run the
    # user's script again in every worker.
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD)
    in_flight: deque[tuple[list[Unit], Any]] = deque()

    def collect() -> list[list[Outcome]]:
        clock.enter(None)
        outcomes, seconds = in_flight[0][1].result()
        in_flight.popleft()
        clock.add(seconds)
        return list(outcomes)

    try:
        for chunk in chunks:
            in_flight.append((chunk, pool.submit(_convert_chunk, recipe, chunk)))
            if len(in_flight) > 3 * workers:
                yield from collect()
        while in_flight:
            yield from collect()
    except loky.BrokenProcessPool:
        near = (in_flight[0][0] if in_flight else chunks[0])[0][0].path
        raise SetupError(
            f"a worker process died at or soon after {near}, perhaps for lack of memory. "
            "Finished shards are kept: run again, with fewer --workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=bool(in_flight))


def _can_travel(recipe: Recipe) -> bool:
    try:
        cloudpickle.dumps(recipe)
    except Exception as error:  # The user's transform may hold anything.
        warn(f"a transform cannot be sent to other processes ({error}), so one does the work. Name it by import path.")
        return False
    return True


def _chunks(units: list[Unit]) -> Iterator[list[Unit]]:
    chunk: list[Unit] = []
    for unit in units:
        chunk.append(unit)
        if len(chunk) == _CHUNK_UNITS or sum(member[0].size for member in chunk) >= _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _convert_unit(recipe: Recipe, unit: Unit, clock: StageClock) -> list[Outcome]:
    clock.enter("read")
    try:
        content = recipe.read(unit[0])
    except (BadFile, MemoryError) as error:
        return [_rejection(error, source, among_others=len(unit) > 1) for source in unit]
    outcomes: list[Outcome] = []
    for source in unit:
        clock.enter("convert")
        try:
            outcomes.append(recipe.convert(source, content, clock.enter))
        except Dropped as dropped:
            outcomes.append(dropped.with_traceback(None))
        except (BadFile, TransformError, MemoryError) as error:
            outcomes.append(_rejection(error, source, among_others=len(unit) > 1))
    return outcomes


def _rejection(error: Exception, source: Source, *, among_others: bool) -> Rejection:
    path, reason = (error.path, error.reason) if isinstance(error, BadFile) else (source.path, str(error))
    if isinstance(error, MemoryError):
        reason = "is too large to convert in this machine's memory; split it"
    return Rejection(
        path, f"{reason} (for {source.id!r})" if among_others and repr(source.id) not in reason else reason
    )


def _convert_chunk(recipe: Recipe, chunk: list[Unit]) -> tuple[list[list[Outcome]], dict[str, float]]:
    clock = StageClock()
    outcomes = [_convert_unit(recipe, unit, clock) for unit in chunk]
    clock.enter(None)
    return outcomes, dict(clock.seconds)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers for it.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
