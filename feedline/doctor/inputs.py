"""The kinds of input that the doctor takes."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.doctor.tensors import is_array, leaves, map_arrays
from feedline.errors import ConfigError

ARRAYS = "arrays"
GENERATOR = "generator"
OTHER = "iterable"
TF_DATA = "tf.data"
# These three are names of base classes, which are recognised without importing their frameworks.
DATA_LOADER = "DataLoader"
PY_DATASET = "PyDataset"
ADAPTER = "DataAdapter"


def kind_of(data: Any) -> str:
    if (tf := sys.modules.get("tensorflow")) and isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)):
        return TF_DATA
    for parent in type(data).__mro__:
        if parent.__name__ in (DATA_LOADER, PY_DATASET, ADAPTER):
            return parent.__name__
    if isinstance(data, Iterator):
        return GENERATOR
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


class DetachableIterator(Iterator[Any]):
    """Wraps the user's iterator. A framework's thread may go on reading, but gets nothing after `detach`."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._lock = threading.Lock()

    def __next__(self) -> Any:
        with self._lock:
            return next(self._items)

    def detach(self) -> None:
        with self._lock:
            self._items = iter(())
