"""Reads and checks shard bytes from Python, as `native.read_into` does from a kernel.

The first call of any kernel starts numba's runtime. A process that opens a dataset and reads one example would then
take 1.5 times as long, with 60 MB more memory.
"""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from feedline.store.checksums import ALWAYS_CHECK, BLOCK_BYTES, RECENT_SECONDS
from feedline.store.files import ShardFiles, file_state
from feedline.store.ranges import CheckedRanges


class PythonReader:
    """It counts the shards' versions by itself, so give it ranges whose `checked` no kernel uses."""

    def __init__(self, paths: list[Path], files: ShardFiles) -> None:
        self._paths = paths
        self._files = files
        self._seen: dict[int, tuple[tuple[int, ...], int]] = {}
        self._counters: dict[int, Iterator[int]] = {}

    def read_into(self, target: NDArray[np.uint8], ranges: CheckedRanges, row: int, start: int) -> bool:
        """Fill `target` from byte `start` of a row's array. False if the shard is short, damaged or unreadable."""
        shard = int(ranges.shard[row])
        kept = int(self._files.descriptors[shard])
        descriptor = kept
        try:
            if kept < 0:
                descriptor = os.open(self._paths[shard], os.O_RDONLY)
            if len(ranges.first_block) and ranges.first_block[row] >= 0:
                return _read_checked(target, descriptor, self._version(shard, descriptor), ranges, row, start)
            return _fill(target, descriptor, int(ranges.offset[row]) + start)
        except OSError:
            return False
        finally:
            if descriptor != kept:
                os.close(descriptor)

    def _version(self, shard: int, descriptor: int) -> int:
        """No lock is needed: threads that see a change at once take different numbers, and only check more."""
        status = os.fstat(descriptor)
        if abs(time.time() - status.st_mtime) <= RECENT_SECONDS:
            return ALWAYS_CHECK
        state = file_state(status, cached=self._files.cached)
        seen, version = self._seen.get(shard, ((), 0))
        if state != seen:
            version = min(next(self._counters.setdefault(shard, itertools.count(1))), ALWAYS_CHECK)
            self._seen[shard] = (state, version)
        return version


def _read_checked(
    target: NDArray[np.uint8], descriptor: int, version: int, ranges: CheckedRanges, row: int, start: int
) -> bool:
    offset = int(ranges.offset[row])
    stop = start + len(target)
    first = int(ranges.first_block[row])
    blocks = slice(first + start // BLOCK_BYTES, first - (-stop // BLOCK_BYTES))
    if version != ALWAYS_CHECK and ranges.checked[blocks].tobytes().count(version) == blocks.stop - blocks.start:
        return _fill(target, descriptor, offset + start)

    before = start % BLOCK_BYTES
    after = min(-stop % BLOCK_BYTES, int(ranges.size[row]) - stop)
    whole = np.empty(before + len(target) + after, np.uint8) if before or after else target
    if not _fill(whole, descriptor, offset + start - before):
        return False
    found = [google_crc32c.value(whole[at : at + BLOCK_BYTES]) for at in range(0, len(whole), BLOCK_BYTES)]
    if found != ranges.checksums[blocks].tolist():
        return False
    ranges.checked[blocks] = version
    if whole is not target:
        target[:] = whole[before : before + len(target)]
    return True


def _fill(target: NDArray[np.uint8], descriptor: int, offset: int) -> bool:
    unread = target.data
    while len(unread) and (count := os.preadv(descriptor, [unread], offset)):
        unread = unread[count:]
        offset += count
    return not len(unread)
