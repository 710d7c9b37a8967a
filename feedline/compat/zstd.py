"""The part of the zstandard package that it does not document as public."""

import functools


@functools.cache
def decoder_addresses() -> tuple[int, int, int]:
    """Of the C functions `ZSTD_createDCtx`, `ZSTD_decompressDCtx` and `ZSTD_freeDCtx`, for kernels to call.

    The package's Python functions would take the GIL again after each of a patch's hundreds of tiles.
    """
    from zstandard._cffi import ffi, lib

    names = ("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx")
    create, decompress, free = (int(ffi.cast("uintptr_t", ffi.addressof(lib, name))) for name in names)
    return create, decompress, free
