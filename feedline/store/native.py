"""Reads shard bytes from inside a kernel, without the GIL.

Copying from a mapping is about twice as fast as `pread`, but if the file is truncated meanwhile, SIGBUS kills the
process. So a mapping is touched only under a Linux read lease, which makes any writer wait until the batch is
gathered. Where no lease is granted, `pread` does the work, and its failures can be reported.

Either way, each block is compared with its checksum when it is first read, just before it is used.
"""

import fcntl
import os
import signal
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedline.compat.numba import CFunction
from feedline.compiled import kernel
from feedline.compiled.crc32c import crc32c, stream_with_crc32c
from feedline.compiled.memory import address_of, array_at, copy_bytes, fence, stream_copy
from feedline.store.checksums import ALWAYS_CHECK, BLOCK_BYTES
from feedline.store.files import MAX_OPEN_SHARDS, ShardFiles
from feedline.store.ranges import CheckedRanges
from feedline.store.versions import current_version

Leases = NDArray[np.int32]
"""What one call of a kernel holds and knows. Shard n has row n modulo the length. Only a mapped one has a lease."""
_LEASE, _SHARD, _VERSION = range(3)

_open = CFunction("open", types.int32(types.uintp, types.int32))
_close = CFunction("close", types.int32(types.int32))
_fcntl = CFunction("fcntl", types.int32(types.int32, types.int32, types.intp))
_lseek = CFunction("lseek", types.int64(types.int32, types.int64, types.int32))
_pread = CFunction("pread", types.intp(types.int32, types.uintp, types.uintp, types.int64))

_READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC
# Other systems have no leases, and nothing is mapped there.
_SET_LEASE = getattr(fcntl, "F_SETLEASE", -1)
_SET_SIGNAL = getattr(fcntl, "F_SETSIG", -1)
# A waiting writer is announced by a signal. The usual one, SIGIO, is fatal; this one is ignored by default.
_HARMLESS_SIGNAL = int(signal.SIGURG)
_REFUSED = -1
_NOT_REQUESTED = -2
# A signal can interrupt a read from a network mount, and errno is out of reach here.
_ATTEMPTS = 3


@kernel()
def no_leases(files: ShardFiles) -> Leases:
    """The leases of one batch, none of them taken yet. Pass it to `release` before returning."""
    return np.full((min(len(files.sizes), MAX_OPEN_SHARDS), 3), _NOT_REQUESTED, np.int32)


@kernel(counts_references=False, forceinline=True)
def mapped_address(files: ShardFiles, leases: Leases, ranges: CheckedRanges, row: int, start: int, size: int) -> int:
    """Where these bytes of a row's array can safely be read until `release`, or 0 if `read_into` must fetch them."""
    address = _leased_address(files, leases, ranges, row)
    if not address or not _is_inside(ranges, row, start, size):
        return 0
    if _has_checksums(ranges, row):
        version = leases[ranges.shard[row], _VERSION]
        for block in range(start // BLOCK_BYTES, -(-(start + size) // BLOCK_BYTES)):
            if not _is_checked(ranges, row, block, version) and not _check(
                files, ranges, row, block, version, address + block * BLOCK_BYTES
            ):
                return 0
    return address + start


@kernel(inner=True, counts_references=False)
def stream_mapped(target: NDArray[Any], files: ShardFiles, leases: Leases, ranges: CheckedRanges, row: int) -> bool:
    """Copy a row's whole array past the cache, and check it on the way. False if `read_into` must fetch it."""
    address = _leased_address(files, leases, ranges, row)
    if not address or target.nbytes != ranges.size[row]:
        return False
    version = leases[ranges.shard[row], _VERSION]
    blocks = -(-target.nbytes // BLOCK_BYTES) if _has_checksums(ranges, row) else 0
    all_checked = True
    for block in range(blocks):
        all_checked &= _is_checked(ranges, row, block, version)
    if all_checked:
        stream_copy(array_at(address, len(target), target), target)
        return True
    intact = True
    for block in range(blocks):
        at = block * BLOCK_BYTES
        found = stream_with_crc32c(files.crc32c, address_of(target) + at, address + at, _block_size(ranges, row, block))
        intact &= _compare(ranges, row, block, version, found)
    fence()
    return intact


@kernel(inner=True, counts_references=False, forceinline=True)
def _leased_address(files: ShardFiles, leases: Leases, ranges: CheckedRanges, row: int) -> int:
    """Of a row's array, or 0. If there is one, its shard's version is in `leases`."""
    shard = ranges.shard[row]
    offset = ranges.offset[row]
    if shard >= len(files.addresses) or offset < 0 or offset + ranges.size[row] > files.sizes[shard]:
        return 0
    if leases[shard, _LEASE] == _NOT_REQUESTED:
        leases[shard, _LEASE] = _lease(files, shard)
    if leases[shard, _LEASE] < 0:
        return 0
    if leases[shard, _SHARD] != shard and _has_checksums(ranges, row):
        _version(files, leases, shard, files.descriptors[shard])
    return int(files.addresses[shard] + offset)


@kernel()
def release(leases: Leases) -> None:
    for descriptor in leases[:, _LEASE]:
        if descriptor >= 0:
            _end_lease(descriptor)


@kernel()
def _lease(files: ShardFiles, shard: int) -> int:
    # A descriptor of its own, because a lease belongs to the open file and other threads hold theirs.
    descriptor: int = _open(files.paths[shard].ctypes.data, _READ_FLAGS)
    if descriptor < 0:
        return _REFUSED
    if (
        _fcntl(descriptor, _SET_SIGNAL, _HARMLESS_SIGNAL) == 0
        and _fcntl(descriptor, _SET_LEASE, fcntl.F_RDLCK) == 0
        and _lseek(files.descriptors[shard], 0, os.SEEK_END) == files.sizes[shard]
    ):
        return descriptor
    _end_lease(descriptor)
    return _REFUSED


@kernel()
def _end_lease(descriptor: int) -> None:
    _fcntl(descriptor, _SET_LEASE, fcntl.F_UNLCK)  # Closing is not enough if the process has just forked.
    _close(descriptor)


@kernel()
def descriptor_of(files: ShardFiles, shard: int) -> int:
    """Negative if the shard cannot be opened."""
    kept: int = files.descriptors[shard]
    return kept if kept >= 0 else _open(files.paths[shard].ctypes.data, _READ_FLAGS)


@kernel()
def close_unless_kept(files: ShardFiles, shard: int, descriptor: int) -> None:
    if files.descriptors[shard] < 0 <= descriptor:
        _close(descriptor)


@kernel(inner=True, counts_references=False)
def read_into(
    target: NDArray[Any], files: ShardFiles, leases: Leases, ranges: CheckedRanges, row: int, start: int
) -> bool:
    """Fill the contiguous `target` from byte `start` of a row's array. False if it is short, damaged or unreadable."""
    return _read(np.int64(target.ctypes.data), target.nbytes, files, leases, ranges, row, start)


@kernel(inner=True, counts_references=False)
def _read(
    target: Any, size: int, files: ShardFiles, leases: Leases, ranges: CheckedRanges, row: int, start: int
) -> bool:
    """Takes an address, so that it is compiled once for all types of array."""
    shard = ranges.shard[row]
    descriptor = descriptor_of(files, shard)
    intact = descriptor >= 0 and _is_inside(ranges, row, start, size)
    # Before the read, so that a write in between cannot pass for checked.
    version = _version(files, leases, shard, descriptor) if intact and _has_checksums(ranges, row) else 0
    intact = intact and _fill(target, size, descriptor, ranges.offset[row] + start)
    for block in range(start // BLOCK_BYTES, -(-(start + size) // BLOCK_BYTES) if version else 0):
        if not intact or _is_checked(ranges, row, block, version):
            continue
        first = block * BLOCK_BYTES
        if start <= first and first + _block_size(ranges, row, block) <= start + size:
            intact = _check(files, ranges, row, block, version, target + first - start)
        else:
            intact = _read_edge(target, size, start, files, descriptor, ranges, row, block, version)
    close_unless_kept(files, shard, descriptor)
    return intact


@kernel(inner=True)
def _read_edge(
    target: int,
    size: int,
    start: int,
    files: ShardFiles,
    descriptor: int,
    ranges: CheckedRanges,
    row: int,
    block: int,
    version: int,
) -> bool:
    """For a block of which the target holds only a part. It gets that part again, from the bytes that were checked."""
    whole = np.empty(_block_size(ranges, row, block), np.uint8)
    first = block * BLOCK_BYTES
    intact = _fill(address_of(whole), len(whole), descriptor, ranges.offset[row] + first)
    intact = intact and _check(files, ranges, row, block, version, address_of(whole))
    part = max(start, first)
    copy_bytes(target + part - start, address_of(whole) + part - first, min(start + size, first + len(whole)) - part)
    return intact and address_of(whole) != 0  # Numba frees an array after its last use, and an address is none.


@kernel(inner=True)
def _fill(target: int, size: int, descriptor: int, offset: int) -> bool:
    done = 0
    failures = 0
    while done < size and failures < _ATTEMPTS:
        count = _pread(descriptor, target + done, size - done, offset + done)
        if count > 0:
            done += count
        else:
            failures += 1
    return done == size


@kernel(inner=True, counts_references=False)
def _version(files: ShardFiles, leases: Leases, shard: int, descriptor: int) -> int:
    """The system is asked once a batch."""
    slot = shard if shard < len(leases) else shard % len(leases)
    if leases[slot, _SHARD] != shard:
        leases[slot, _SHARD] = shard
        leases[slot, _VERSION] = current_version(files, shard, descriptor)
    return int(np.int64(leases[slot, _VERSION]))


@kernel(inner=True, counts_references=False)
def _is_inside(ranges: CheckedRanges, row: int, start: int, size: int) -> bool:
    return bool(start >= 0 and start + size <= ranges.size[row])


@kernel(inner=True, counts_references=False)
def _has_checksums(ranges: CheckedRanges, row: int) -> bool:
    return bool(len(ranges.first_block) > 0 and ranges.first_block[row] >= 0)


@kernel(inner=True, counts_references=False)
def _block_size(ranges: CheckedRanges, row: int, block: int) -> int:
    return int(min(BLOCK_BYTES, ranges.size[row] - block * BLOCK_BYTES))


@kernel(inner=True, counts_references=False)
def _is_checked(ranges: CheckedRanges, row: int, block: int, version: int) -> bool:
    return bool(ranges.checked[ranges.first_block[row] + block] == version and version != ALWAYS_CHECK)


@kernel(inner=True, counts_references=False)
def _check(files: ShardFiles, ranges: CheckedRanges, row: int, block: int, version: int, address: int) -> bool:
    return _compare(ranges, row, block, version, crc32c(files.crc32c, address, _block_size(ranges, row, block)))


@kernel(inner=True, counts_references=False)
def _compare(ranges: CheckedRanges, row: int, block: int, version: int, found: int) -> bool:
    number = ranges.first_block[row] + block
    if found != ranges.checksums[number]:
        return False
    ranges.checked[number] = version
    return True
