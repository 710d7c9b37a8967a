"""Arrow IPC shards."""

import struct
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline.store.example import Example, Payload, shape_of

_FOOTER_BYTES_PER_BATCH = 24
_BUFFER_BYTES = 1 << 15


class ArrowWriter:
    """One record batch an example, so that nothing is buffered and each array is one run of bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Arrow writes each small part of a batch by itself. Large ones pass the buffer by.
        self._file = pa.BufferedOutputStream(pa.OSFile(str(path), "wb"), _BUFFER_BYTES)
        self._writer: Any = None
        self._offsets: dict[str, list[int]] = {}
        self._array_columns: dict[str, tuple[int, Any]] = {}
        """The place and the type of each."""
        self._examples = 0

    @property
    def size(self) -> int:
        return int(self._file.tell()) + self._examples * _FOOTER_BYTES_PER_BATCH

    def add(self, example: Example) -> None:
        small: dict[str, Any] = {"id": example.id, **example.labels}
        if self._writer is None:
            self._start(small, example.arrays)
        small |= {f"{name}_shape": shape_of(payload) for name, payload in example.arrays.items()}
        # In one call, since the call takes longer than the conversion.
        columns = pa.array([small], self._small_columns).flatten()
        for name, (place, arrow_type) in self._array_columns.items():
            columns.insert(place, _single_row(example.arrays[name], arrow_type))
        self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=self._schema))
        self._examples += 1

    def _start(self, labels: dict[str, str | int], arrays: dict[str, Payload]) -> None:
        types = {name: pa.string() if isinstance(value, str) else pa.int64() for name, value in labels.items()}
        for name, payload in arrays.items():
            self._array_columns[name] = (len(types), _type_of(payload))
            types |= {name: _type_of(payload), f"{name}_shape": pa.list_(pa.int64())}
        self._schema = pa.schema(types)
        self._small_columns = pa.struct([field for field in self._schema if field.name not in arrays])
        self._writer = pa.ipc.new_file(self._file, self._schema)
        self._offsets = {name: [] for name in arrays}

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


def _type_of(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        return pa.large_binary()
    # Arrow would pack booleans into bits.
    return pa.large_list(pa.uint8() if payload.dtype == bool else pa.from_numpy_dtype(payload.dtype))


def _single_row(payload: Payload, arrow_type: Any) -> Any:
    length = len(payload) if isinstance(payload, bytes) else payload.size
    bounds = pa.py_buffer(struct.pack("qq", 0, length))
    if isinstance(payload, bytes):
        return pa.Array.from_buffers(arrow_type, 1, [None, bounds, pa.py_buffer(payload)])
    assert payload.dtype.isnative
    values = pa.Array.from_buffers(arrow_type.value_type, length, [None, pa.py_buffer(payload.ravel())])
    return pa.Array.from_buffers(arrow_type, 1, [None, bounds], children=[values])
