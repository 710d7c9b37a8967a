"""Packs converted examples into shards, and commits each with its receipt."""

import contextlib
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import STAMP, Receipt, ShardFacts, fields_digest
from feedline.preprocess.preprocessor import Converted, Totals, add_totals
from feedline.preprocess.sources.discovery import Source
from feedline.preprocess.sources.fields import FieldValues, fields_to_json
from feedline.store.checksums import CHECKSUM_PREFIX, block_checksums, checksum_column
from feedline.store.example import DoesNotFit, Example, dtype_of, shape_of, size_of
from feedline.store.formats import WRITERS
from feedline.store.index import SUMMARY_PREFIX
from feedline.store.manifest import Shard

# More than either format adds around an example for each of its arrays, the file's footer included.
_FRAMING_BYTES = 2048


class ShardTarget(NamedTuple):
    """Where shards go, and how they are made."""

    output: Output
    format: str
    size_limit: int
    settings_digest: str
    has_transforms: bool = False


class ShardPacker:
    """Fills one shard for each split and ends it at the size limit, so the same input gives the same files."""

    def __init__(self, target: ShardTarget) -> None:
        self._target = target
        self._open: dict[str, _OpenShard] = {}
        self._layout: tuple[str, dict[str, str]] | None = None
        self.names: list[str] = []

    def add(self, source: Source, converted: Converted) -> None:
        split = str(source.split)
        example = converted.example
        self._check_layout(example)
        size = example.size + _FRAMING_BYTES * len(example.arrays)
        if split in self._open and self._open[split].writer.size + size > self._target.size_limit:
            self._finish(split)
        if split not in self._open:
            self._open[split] = _OpenShard(self._target)
        self._open[split].add(source, converted)

    def flush(self) -> None:
        for split in list(self._open):
            self._finish(split)

    def close(self) -> None:
        """Drop the unfinished shards."""
        while self._open:
            with contextlib.suppress(OSError):  # A full disk refuses the last bytes too.
                self._open.popitem()[1].writer.close()

    def _finish(self, split: str) -> None:
        if self._open[split].columns:
            self.names.append(self._open[split].commit(split))
        self._open.pop(split).writer.close()

    def _check_layout(self, example: Example) -> None:
        """The user's own code may give anything, and all examples of a dataset have the same columns."""
        layout = dict.fromkeys(example.labels, "present")
        for name, payload in example.arrays.items():
            layout[name] = f"{dtype_of(payload)} with {len(shape_of(payload))} axes"
        self._layout = self._layout or (example.id, layout)
        first_id, first = self._layout
        for key in first | layout:
            if layout.get(key) != first.get(key):
                raise DoesNotFit(
                    f"{key!r} is {layout.get(key, 'absent')} in {example.id!r}, and {first.get(key, 'absent')} in "
                    f"{first_id!r}; give every example the same keys and types"
                )


class _OpenShard:
    def __init__(self, target: ShardTarget) -> None:
        self._target = target
        self._draft = target.output.draft()
        self.writer = WRITERS[target.format](self._draft)
        self.columns: defaultdict[str, list[Any]] = defaultdict(list)
        self._arrays: dict[str, str] = {}
        self._checksums: defaultdict[str, list[NDArray[np.uint32]]] = defaultdict(list)
        self._totals: Totals = {}
        self._notes: Counter[str] = Counter()
        self._first_with: dict[str, str] = {}
        self._sources: list[Source] = []
        self._changed_fields: list[FieldValues] = []

    def add(self, source: Source, converted: Converted) -> None:
        example = converted.example
        self.writer.add(example)
        row: dict[str, Any] = {"id": example.id, STAMP: source.stamp, **example.labels}
        for name, payload in example.arrays.items():
            row |= {f"{name}_bytes": size_of(payload), f"{name}_shape": shape_of(payload)}
            self._arrays[name] = dtype_of(payload)
            self._checksums[CHECKSUM_PREFIX + name].append(block_checksums(payload))
        row |= {f"{name}_values": np.asarray(example.arrays[name], float).ravel() for name in converted.indexed}
        row |= {SUMMARY_PREFIX + name: values.astype(float).ravel() for name, values in converted.summaries.items()}
        for name, value in row.items():
            self.columns[name].append(value)
        self._sources.append(source)
        self._changed_fields.append(converted.changed_fields)
        add_totals(self._totals, converted.totals)
        self._notes.update(dict.fromkeys(converted.notes, 1))
        self._first_with = dict.fromkeys(converted.notes, example.id) | self._first_with

    def commit(self, split: str) -> str:
        output, shard_format, _, settings_digest, has_transforms = self._target
        offsets, sidecars = self.writer.finish()
        stored = output.commit_by_content(self._draft, split, shard_format)
        side_files = [output.write(stored.name + suffix, content) for suffix, content in sidecars.items()]
        shard = Shard(**stored.model_dump(), split=split, examples=len(self.columns["id"]), sidecars=side_files)
        facts = ShardFacts(
            shard=shard,
            settings_digest=settings_digest,
            arrays=self._arrays,
            totals={name: values.tolist() for name, values in self._totals.items()},
            notes=self._notes,
            first_with=self._first_with,
            fields_digest=fields_digest(self._sources) if has_transforms else None,
            changed_fields=fields_to_json(self._changed_fields) if any(self._changed_fields) else None,
        )
        columns = {**self.columns, **{f"{name}_offset": values for name, values in offsets.items()}}
        rows = pa.table({name: pa.array(values, _type_of(values[0])) for name, values in columns.items()})
        for name, checksums in self._checksums.items():
            rows = rows.append_column(name, checksum_column(checksums))
        Receipt(facts, rows).save(output)
        return shard.name


def _type_of(value: Any) -> Any:
    # 64-bit offsets throughout: the text of a large corpus passes 2 GiB.
    lists = {list: pa.large_list(pa.int64()), np.ndarray: pa.large_list(pa.float64())}
    return {str: pa.large_string(), int: pa.int64(), **lists}[type(value)]
