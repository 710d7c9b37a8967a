"""Tells the system which bytes of the shards will soon be read, so that it fetches many at once."""

import os

from numba import types

from feedline.compiled import kernel
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import close_unless_kept, descriptor_of

CAN_ADVISE = hasattr(os, "posix_fadvise")

_fadvise = types.ExternalFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
# Linux quietly cuts each request to a size that depends on the disk, and is seldom below this.
_PIECE = 512 << 10


@kernel(release_gil=True)
def will_need(files: ShardFiles, spans: ByteRanges) -> None:
    for number, shard in enumerate(spans.shard):
        descriptor = descriptor_of(files, shard)
        start = spans.offset[number]
        stop = start + spans.size[number] if descriptor >= 0 else start
        for offset in range(start, stop, _PIECE):
            _fadvise(descriptor, offset, min(_PIECE, stop - offset), _WILL_NEED)
        close_unless_kept(files, shard, descriptor)
