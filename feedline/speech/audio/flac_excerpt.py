"""Decodes a part of a stored FLAC file, and reads only the bytes that libsndfile needs to find and decode it."""

import io
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from feedline.errors import BadFile, DataError
from feedline.store.reader import Store


class _StoredFile(io.RawIOBase):
    def __init__(self, store: Store, array: str, row: int) -> None:
        self._store = store
        self._array = array
        self._row = row
        self._size: int = store.index.value(f"{array}_bytes", row)
        self._position = 0
        self.error: DataError | None = None
        """Kept for later, since libsndfile cannot pass an exception on."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = range(self._position, min(self._position + len(buffer), self._size))
        try:
            memoryview(buffer)[: len(part)] = self._store.read(self._array, self._row, part).data
        except DataError as error:
            self.error = error
            return 0
        self._position += len(part)
        return len(part)


def read_flac_excerpt(store: Store, array: str, row: int, part: range) -> NDArray[np.int16]:
    file = _StoredFile(store, array, row)
    try:
        pcm: NDArray[np.int16] = soundfile.read(file, len(part), part.start, dtype="int16")[0]
    except soundfile.LibsndfileError:
        pcm = np.empty(0, np.int16)
    if file.error:
        raise file.error
    if pcm.shape != (len(part),):
        advice = "`feedline verify` lists all damaged shards."
        raise BadFile(store.shard_path(row), f"is damaged: stored FLAC does not decode. {advice}")
    return pcm
