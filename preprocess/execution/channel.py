"""Messages between a job and a worker. multiprocessing's pipe would copy each array several more times."""

import pickle
import select
import socket
import struct
from typing import Any

import cloudpickle
import numpy as np

_SIZE = struct.Struct("Q")
# A smaller array travels inside the pickle, which saves two system calls.
_LARGE_BYTES = 1 << 14
_BUFFER_BYTES = 1 << 20


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
                large.append(buffer.raw())
            return not is_large

        pickled = cloudpickle.dumps(message, 5, stays_inside)  # A message may hold a class of the user's own.
        head = pickle.dumps((pickled, [len(part) for part in large]))
        self.socket.settimeout(None)
        self.socket.sendall(_SIZE.pack(len(head)) + head)
        for part in large:
            self.socket.sendall(part)

    def wait(self, seconds: float) -> bool:
        """Whether a message starts, or the other end goes, within this time."""
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        return bool(readable.poll(1000 * seconds))

    def receive(self, seconds: float | None) -> Any:
        """Raises TimeoutError after so long a silence, and EOFError if the other end has gone."""
        self.socket.settimeout(seconds)
        pickled, sizes = pickle.loads(self._read(*_SIZE.unpack(self._read(_SIZE.size))))
        return pickle.loads(pickled, buffers=list(map(self._read, sizes)))

    def _read(self, size: int) -> memoryview:
        whole = np.empty(size, np.uint8).data
        unread = whole
        while len(unread):
            if not (count := self.socket.recv_into(unread)):
                raise EOFError
            unread = unread[count:]
        return whole
