"""Reads shard bytes from inside a kernel, without the GIL.

Shards are read with `pread`, not mapped. A mapped file that is truncated, or whose network mount drops, kills the
process with SIGBUS; a failed read can be reported. docs/architecture.md has the cost.
"""

import os
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.store.reader import ShardFiles

_open = types.ExternalFunction("open", types.int32(types.uintp, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_pread = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.uintp, types.int64))
_READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC
# A signal can interrupt a read from a network mount, and errno is out of reach here.
_ATTEMPTS = 3


@kernel()
def read_into(target: NDArray[Any], files: ShardFiles, shard: int, offset: int) -> bool:
    """Fill the contiguous array `target` from a shard. False if the shard ends early or cannot be read."""
    kept = files.descriptors[shard]
    descriptor = kept if kept >= 0 else _open(files.paths[shard].ctypes.data, _READ_FLAGS)
    done, failures = 0, 0
    while descriptor >= 0 and done < target.nbytes and failures < _ATTEMPTS:
        count = _pread(descriptor, target.ctypes.data + np.uintp(done), target.nbytes - done, offset + done)
        if count > 0:
            done += count
        else:
            failures += 1
    if kept < 0 and descriptor >= 0:
        _close(descriptor)
    return done == target.nbytes
