"""Random access to single examples."""

import operator
import os
from collections.abc import Iterator
from typing import Any, SupportsIndex

from feedline.config.schema import Config
from feedline.config.storage import StorageSettings
from feedline.kind import kind_of
from feedline.store.reader import Store
from feedline.utils.url import Location, location_of


class Dataset:
    """Random access to the examples of a preprocessed dataset.

    Rows are sorted by id and span all splits, and a batch's `index` holds these rows. With `pipeline.mix`, the rows of
    the other datasets follow.

    Example:
        >>> dataset = builder.prepare()
        >>> example = dataset[0]
    """

    def __init__(self, store: Store) -> None:
        """Use `Dataset.open`."""
        self._store = store
        self._kind = kind_of(store)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Dataset":
        """Open a dataset without a config.

        Args:
            path: Its folder or URL.

        Returns:
            The dataset.

        Raises:
            ConfigError: There is no dataset there.
            DataError: It is damaged, or was written by a newer feedline.

        Example:
            >>> dataset = feedline.Dataset.open(builder.config["dataset"])
        """
        return cls(Store(location_of(path)))

    @property
    def splits(self) -> dict[str, int]:
        """The number of examples in each split."""
        return dict(self._store.manifest.splits)

    def __len__(self) -> int:
        """The number of examples in all splits."""
        return len(self._store.index)

    def __getitem__(self, key: SupportsIndex | str) -> dict[str, Any]:
        """Read one example.

        Args:
            key: A row, or an id.

        Returns:
            Its `id`, its `split`, its stored arrays, and each field that it has a value for.

        Raises:
            IndexError: There is no such row.
            KeyError: There is no such id.
            DataError: Its shard cannot be read.
        """
        row = self._row(key)
        index = self._store.index
        split = self._store.manifest.shards[index.value("shard", row)].split
        stored = self._kind.read_example(self._store, row)
        return {"id": index.value("id", row), "split": split, **self._store.fields.of_row(row), **stored}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The examples, in the order of their rows."""
        return (self[row] for row in range(len(self)))

    def __contains__(self, example_id: object) -> bool:
        """Look for an example.

        Args:
            example_id: Its id.

        Returns:
            Whether the dataset has it.
        """
        return isinstance(example_id, str) and self._store.index.find(example_id) is not None

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        # File descriptors mean nothing in another process, so a copy opens the folder again.
        return _reopen, (self._store.folders, self._store.storage)

    def __repr__(self) -> str:
        return f"<feedline.Dataset {self._store.folder}: {self._store.manifest.kind}, {self.splits}>"

    def _row(self, key: SupportsIndex | str) -> int:
        if isinstance(key, str):
            found = self._store.index.find(key)
            if found is None:
                example = self._store.index.value("id", 0)
                raise KeyError(f"{self._store.folder} has no example {key!r}; its ids look like {example!r}")
            return found
        row = operator.index(key)
        if not -len(self) <= row < len(self):
            raise IndexError(f"{self._store.folder} has {len(self)} examples, so there is no row {row}")
        return row % len(self)


def open_store(config: Config) -> Store:
    store = Store(*config.weights(), storage=config.storage)
    if len(store.folders) > 1:
        kind_of(store).prepare_mixture(store)
    return store


def _reopen(folders: list[Location], storage: StorageSettings) -> Dataset:
    return Dataset(Store(*folders, storage=storage))
