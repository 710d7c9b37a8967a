"""What kind of input a diagnosis was given."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.doctor.tensors import is_array, leaves, map_arrays
from feedline.errors import ConfigError

ARRAYS = "arrays"
ONE_SHOT = "generator"
OTHER = "iterable"
TF_DATA = "tf.data"
DATA_LOADER = "DataLoader"
PY_DATASET = "PyDataset"
ADAPTER = "DataAdapter"

_BY_CLASS_NAME = {
    "DatasetV2": TF_DATA,
    "DistributedDatasetInterface": TF_DATA,
    "DataLoader": DATA_LOADER,
    "PyDataset": PY_DATASET,
    "DataAdapter": ADAPTER,
}


def kind_of(data: Any) -> str:
    for parent in type(data).__mro__:
        if parent.__name__ in _BY_CLASS_NAME:
            return _BY_CLASS_NAME[parent.__name__]
    if isinstance(data, Iterator):
        return ONE_SHOT
    parts = [part for part in leaves(data) if part is not None]
    if parts and not isinstance(data, list) and all(is_array(part) and len(part.shape) for part in parts):
        return ARRAYS
    if isinstance(data, str | bytes | tuple | dict) or not isinstance(data, Iterable):
        raise ConfigError(
            f"diagnose cannot take batches from this {type(data).__name__}. Give it a pipeline, a dataset, a loader, "
            "a generator that has been called, or arrays as (x, y)."
        )
    return OTHER


def in_batches(data: Any, size: int) -> Iterator[Any]:
    rows = min(part.shape[0] for part in leaves(data) if part is not None)
    for start in range(0, max(rows - size + 1, min(rows, 1)), size):
        yield map_arrays(lambda array: array[start : start + size], data)  # noqa: B023  # It is called at once.


class Borrowed(Iterator[Any]):
    """Someone's iterator. A framework's thread may go on reading from it, but not after `give_back`."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._lock = threading.Lock()

    def __next__(self) -> Any:
        with self._lock:
            return next(self._items)

    def give_back(self) -> None:
        with self._lock:
            self._items = iter(())
