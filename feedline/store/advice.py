"""Tells the system which bytes of the shards will soon be read, so that it fetches many at once."""

import os

from numba import types

from feedline.compat.numba import CFunction
from feedline.compiled import kernel
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import close_unless_kept, descriptor_of

CAN_ADVISE = hasattr(os, "posix_fadvise")

_fadvise = CFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
# Linux quietly cuts each request to a size that depends on the disk, and is seldom below this.
_REQUEST_BYTES = 512 << 10


@kernel(release_gil=True)
def will_need(files: ShardFiles, ranges: ByteRanges) -> None:
    for number, shard in enumerate(ranges.shard):
        descriptor = descriptor_of(files, shard)
        start = ranges.offset[number]
        stop = start + ranges.size[number] if descriptor >= 0 else start
        for offset in range(start, stop, _REQUEST_BYTES):
            _fadvise(descriptor, offset, min(_REQUEST_BYTES, stop - offset), _WILL_NEED)
        close_unless_kept(files, shard, descriptor)
