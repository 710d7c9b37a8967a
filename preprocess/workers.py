"""Converts sources on several cores, in order, with a bounded amount in flight."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import loky

from feedline.errors import BadFile, SetupError
from feedline.preprocess.recipe import Converted, Recipe, Rejection, Source

Outcome = Converted | Rejection

_CHUNK_BYTES = 1_000_000
_CHUNK_SOURCES = 64
# A process takes a second or two to start, in which this one converts about so much.
_BYTES_WORTH_A_PROCESS = 25_000_000
# Each worker has a core, so libraries must not start threads for all the others.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def convert_all(recipe: Recipe, sources: list[Source], workers: int | None) -> Generator[Outcome, None, None]:
    chunks = list(_chunks(sources))
    worthwhile = sum(source.size for source in sources) // _BYTES_WORTH_A_PROCESS
    workers = min(workers or min(loky.cpu_count(), worthwhile), len(chunks))
    if workers <= 1:
        yield from (_convert(recipe, source) for source in sources)
        return

    # loky, because forking is unsafe once TensorFlow is loaded, and the standard library's other start methods run the
    # user's script again in every worker.
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD)
    in_flight: deque[tuple[list[Source], Any]] = deque()
    try:
        for chunk in chunks:
            in_flight.append((chunk, pool.submit(_convert_chunk, recipe, chunk)))
            if len(in_flight) > 3 * workers:
                yield from in_flight[0][1].result()
                in_flight.popleft()
        while in_flight:
            yield from in_flight[0][1].result()
            in_flight.popleft()
    except loky.BrokenProcessPool:
        near = (in_flight[0][0] if in_flight else chunks[0])[0].path
        raise SetupError(
            f"a worker process died at or soon after {near}, perhaps for lack of memory. "
            "Finished shards are kept: run again, with fewer --workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=bool(in_flight))


def _chunks(sources: list[Source]) -> Iterator[list[Source]]:
    chunk: list[Source] = []
    for source in sources:
        chunk.append(source)
        if len(chunk) == _CHUNK_SOURCES or sum(member.size for member in chunk) >= _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _convert(recipe: Recipe, source: Source) -> Outcome:
    try:
        return recipe.convert(source)
    except BadFile as error:
        return Rejection(error.path, error.reason)
    except MemoryError:
        return Rejection(source.path, "is too large to convert in this machine's memory; split it")


def _convert_chunk(recipe: Recipe, chunk: list[Source]) -> list[Outcome]:
    return [_convert(recipe, source) for source in chunk]


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers for it.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
