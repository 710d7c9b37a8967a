"""Holds a dataset's shards open, and maps them where that is safe and pays."""

import contextlib
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compat.crc32c import crc32c_address
from feedline.store.manifest import Shard

# Whatever reads returns this, or the number of a shard that failed. The kernels for volumes return a row instead.
ALL_READ = -1
# Far below the usual limit of open files. Shards past this many are opened for each read.
MAX_OPEN_SHARDS = 64
# On any other file system, another machine could change a mapped file, and no local lease would stop it.
_LOCAL_FILE_SYSTEMS = ("btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs")


class ShardFiles(NamedTuple):
    """The shards in a form that a kernel can take. Valid while their `OpenShards` lives."""

    paths: NDArray[np.uint8]
    """A row of zero-terminated bytes for each shard."""
    sizes: NDArray[np.int64]
    descriptors: NDArray[np.int32]
    """-1 where the shard is not kept open."""
    addresses: NDArray[np.int64]
    """Where each mapped shard starts in memory. Only the first shards are mapped."""
    versions: NDArray[np.int64]
    """What `versions.py` last saw of each shard's file."""
    crc32c: int
    """The address of the function that computes checksums."""
    cached: bool


def file_state(status: os.stat_result, *, cached: bool = False) -> tuple[int, ...]:
    """It differs once a file has been written to or replaced. The cache changes the ctime whenever it notes a use."""
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if cached else status.st_ctime_ns


class OpenShards:
    def __init__(self, local_paths: list[Path], shards: list[Shard], *, cached: bool) -> None:
        """`cached` files may be evicted, so none is kept open."""
        paths = list(map(os.fsencode, local_paths))
        sizes = np.array([shard.bytes for shard in shards], np.int64)
        descriptors = np.full(len(shards), -1, np.int32)
        self._mappings: list[NDArray[np.uint8]] = []
        # Whatever fails here is tried again at the first read, which reports it.
        with contextlib.suppress(OSError, ValueError):
            for number, path in enumerate([] if cached else paths[:MAX_OPEN_SHARDS]):
                descriptors[number] = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, int(descriptors[number])).atexit = False
            kept = descriptors[:MAX_OPEN_SHARDS].tolist()
            if not cached and _worth_mapping(kept, int(sizes.sum())):
                for descriptor, shard in zip(kept, shards, strict=False):
                    mapping = mmap.mmap(descriptor, shard.bytes, access=mmap.ACCESS_READ)
                    self._mappings.append(np.frombuffer(mapping, np.uint8))
        terminated = np.array([path + b"\0" for path in paths]).view(np.uint8).reshape(len(paths), -1)
        addresses = np.array([mapping.ctypes.data for mapping in self._mappings], np.int64)
        versions = np.zeros(len(shards), np.int64)
        self.files = ShardFiles(terminated, sizes, descriptors, addresses, versions, crc32c_address(), cached)


def _worth_mapping(descriptors: list[int], dataset_bytes: int) -> bool:
    # A page fault reads far more than one example, which is waste unless the whole dataset stays in the page cache.
    if sys.platform != "linux" or dataset_bytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        return False
    local = set()
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if mount.partition(" - ")[2].partition(" ")[0] in _LOCAL_FILE_SYSTEMS:
            local.add(os.makedev(*map(int, mount.split()[2].split(":"))))
    return all(os.fstat(descriptor).st_dev in local for descriptor in descriptors)
