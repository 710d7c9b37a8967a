"""The part of the google-crc32c package that it does not document as public."""

import ctypes
import functools


@functools.cache
def crc32c_address() -> int:
    """Of the C function `crc32c_value`, for kernels to call. 0 if this build of the package does not export it.

    The library picks the processor's CRC instructions when it runs. Its Python functions would need the GIL.
    """
    try:
        from google_crc32c import _crc32c

        return ctypes.cast(ctypes.CDLL(_crc32c.__file__).crc32c_value, ctypes.c_void_p).value or 0
    except (ImportError, OSError, AttributeError):
        return 0
