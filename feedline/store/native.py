"""Reads shard bytes from inside a kernel, without the GIL.

Copying from a mapping is about twice as fast as `pread`, but if the file is truncated meanwhile, SIGBUS kills the
process. So a mapping is touched only under a Linux read lease, which makes any writer wait until the batch is
gathered. Where no lease is granted, `pread` does the work, and its failures can be reported.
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
from feedline.store.files import ShardFiles

Leases = NDArray[np.int32]
# A kernel that reads returns this, or the number of a shard that failed. Those for volumes return a row instead.
ALL_READ = -1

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
    return np.full(len(files.addresses), _NOT_REQUESTED, np.int32)


@kernel()
def mapped_address(files: ShardFiles, leases: Leases, shard: int, offset: int, size: int) -> int:
    """Where these bytes of a shard can safely be read until `release`, or 0 if `read_into` must fetch them."""
    if shard >= len(leases) or offset < 0 or offset + size > files.sizes[shard]:
        return 0
    if leases[shard] == _NOT_REQUESTED:
        leases[shard] = _lease(files, shard)
    return int(files.addresses[shard]) + offset if leases[shard] >= 0 else 0


@kernel()
def release(leases: Leases) -> None:
    for descriptor in leases:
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


@kernel()
def read_into(target: NDArray[Any], files: ShardFiles, shard: int, offset: int) -> bool:
    """Fill the contiguous array `target` from a shard. False if the shard ends early or cannot be read."""
    descriptor = descriptor_of(files, shard)
    done = 0
    failures = 0
    while descriptor >= 0 and done < target.nbytes and failures < _ATTEMPTS:
        count = _pread(descriptor, target.ctypes.data + np.uintp(done), target.nbytes - done, offset + done)
        if count > 0:
            done += count
        else:
            failures += 1
    close_unless_kept(files, shard, descriptor)
    return done == target.nbytes
