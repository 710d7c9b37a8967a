"""Notices, inside a kernel, that a shard's file has changed, so that its blocks are checked again.

A shard's version is a small number that rises whenever its file is seen with another inode, size, mtime or ctime.
A block counts as checked only in the version in which that was done.
"""

import ctypes
import os
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from feedline.compat.numba import CFunction
from feedline.compiled import kernel, llvm_function
from feedline.compiled.memory import address_of
from feedline.store.checksums import ALWAYS_CHECK, RECENT_SECONDS
from feedline.store.files import ShardFiles

_lseek = CFunction("lseek", types.int64(types.int32, types.int64, types.int32))
# Unlike that of `fstat`, the layout of its result is the same on every processor.
_statx = CFunction("statx", types.int32(types.int32, types.int64, types.int32, types.uint32, types.int64))
_time = CFunction("time", types.int64(types.int64))
_AT_EMPTY_PATH = 0x1000
_STATX_BASIC_STATS = 0x7FF
_STATX_WORDS = 32
# Of those 64-bit words: the inode, the size, and the seconds and nanoseconds of mtime and ctime.
_STATX_FIELDS = (4, 5, 14, 15, 12, 13)
_WITHOUT_CTIME = 4
_MTIME_SECONDS = 14
_MIXER = 0x5851F42D4C957F2D
_VERSION_BITS = 8


@llvm_function(types.boolean(types.int64, types.int64, types.int64))
def _compare_and_swap(builder: Any, address: Any, expected: Any, wanted: Any) -> Any:
    pointer = builder.inttoptr(address, ir.IntType(64).as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, expected, wanted, "seq_cst"), 1)


@kernel(inner=True)
def _hash_of_size(descriptor: int, cached: bool) -> tuple[int, int]:
    return int(_lseek(descriptor, 0, os.SEEK_END)), 0


@kernel(inner=True)
def _hash_of_status(descriptor: int, cached: bool) -> tuple[int, int]:
    """Of what `files.file_state` gives, and the mtime."""
    status = np.zeros(_STATX_WORDS + 1, np.int64)
    empty_path = address_of(status[_STATX_WORDS:])
    if _statx(descriptor, empty_path, _AT_EMPTY_PATH, _STATX_BASIC_STATS, address_of(status)):
        return _hash_of_size(descriptor, cached)
    mixed = 0
    for number in range(_WITHOUT_CTIME if cached else len(_STATX_FIELDS)):
        mixed = (mixed + status[_STATX_FIELDS[number]]) * _MIXER
    return mixed, status[_MTIME_SECONDS]


_hash_of_file = _hash_of_status if hasattr(ctypes.CDLL(None), "statx") else _hash_of_size


@kernel(inner=True)
def current_version(files: ShardFiles, shard: int, descriptor: int) -> int:
    """From 1 to ALWAYS_CHECK. The hash and the version share one word, so that threads change both at once."""
    hashed, modified = _hash_of_file(descriptor, files.cached)
    if abs(_time(0) - modified) <= RECENT_SECONDS:
        return ALWAYS_CHECK
    hashed = (2 * hashed + 1) << _VERSION_BITS
    while True:
        seen = files.versions[shard]
        version: int = seen & ALWAYS_CHECK
        if seen - version == hashed:
            return version
        version = min(version + 1, ALWAYS_CHECK)
        if _compare_and_swap(address_of(files.versions[shard:]), seen, hashed + version):
            return version
