"""Arrow IPC shards."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.store.example import Example, Payload, shape_of, size_of

_FOOTER_BYTES_PER_BATCH = 24


class ArrowWriter:
    """One record batch an example, so that nothing is buffered and each array is one run of bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = pa.OSFile(str(path), "wb")
        self._writer: Any = None
        self._offsets: dict[str, list[int]] = {}
        self._examples = 0

    @property
    def size(self) -> int:
        return int(self._file.tell()) + self._examples * _FOOTER_BYTES_PER_BATCH

    def add(self, example: Example) -> None:
        columns = {
            name: pa.array([value], pa.string() if isinstance(value, str) else pa.int64())
            for name, value in {"id": example.id, **example.labels}.items()
        }
        for name, payload in example.arrays.items():
            columns[name] = _single_row(payload)
            columns[f"{name}_shape"] = pa.array([shape_of(payload)], pa.list_(pa.int64()))
        batch = pa.RecordBatch.from_pydict(columns)
        if self._writer is None:
            self._writer = pa.ipc.new_file(self._file, batch.schema)
            self._offsets = {name: [] for name in example.arrays}
        self._writer.write_batch(batch)
        self._examples += 1

    def finish(self) -> tuple[dict[str, list[int]], dict[str, bytes]]:
        self._writer.close()
        self._file.close()
        # Arrow does not say where it put a buffer, but a mapped read points straight at it.
        with pa.memory_map(str(self._path)) as mapping:
            whole = mapping.read_buffer()
            reader = pa.ipc.open_file(whole)
            for number in range(reader.num_record_batches):
                batch = reader.get_batch(number)
                for name, found in self._offsets.items():
                    values = batch[name].buffers()[-1]
                    found.append(values.address - whole.address if values and values.size else 0)
        return self._offsets, {}

    def close(self) -> None:
        self._file.close()


def _single_row(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        bounds = pa.py_buffer(np.array([0, size_of(payload)], np.int64))
        return pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(payload)])
    values = payload.ravel().view(np.uint8) if payload.dtype == bool else payload.ravel()  # Arrow would pack bits.
    return pa.LargeListArray.from_arrays(np.array([0, payload.size], np.int64), pa.array(values))
