"""Packs converted examples into shards, and commits each with its receipt."""

import contextlib
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import STAMP, ExampleLayout, ShardFacts, fields_digest, save_receipt
from feedline.preprocess.preprocessor import Converted, Totals, add_totals
from feedline.preprocess.sources.fields import FieldValues, fields_to_json
from feedline.preprocess.sources.source import Source
from feedline.store.checksums import CHECKSUM_PREFIX, block_checksums
from feedline.store.example import DoesNotFit, Example, dtype_of, shape_of, size_of
from feedline.store.formats import WRITERS
from feedline.store.index import SUMMARY_PREFIX
from feedline.store.manifest import Shard

# More than either format adds around an example for each of its arrays, the file's footer included.
_FRAMING_BYTES = 2048
_BATCH_ROWS = 4096


class ShardTarget(NamedTuple):
    """Where shards go, and how they are made."""

    output: Output
    format: str
    size_limit: int
    settings_digest: str
    has_transforms: bool = False


class ShardPacker:
    """Fills one shard for each split and ends it at the size limit, so the same input gives the same files."""

    def __init__(self, target: ShardTarget, layout: ExampleLayout | None) -> None:
        """`layout` is that of the task's finished shards, if it has any."""
        self._target = target
        self._open: dict[str, _OpenShard] = {}
        self._layout = layout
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
        if self._open[split].examples:
            self.names.append(self._open[split].commit(split, self._layout))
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
        self.examples = 0
        self._batches: list[Any] = []
        self._columns: defaultdict[str, list[Any]] = defaultdict(list)
        """Of the rows that are in no batch yet."""
        self._arrays: dict[str, str] = {}
        self._totals: Totals = {}
        self._notes: Counter[str] = Counter()
        self._first_with: dict[str, str] = {}
        self._fields_digests: list[str] = []
        self._changed_fields: list[FieldValues] = []

    def add(self, source: Source, converted: Converted) -> None:
        example = converted.example
        self.writer.add(example)
        row: dict[str, Any] = {"id": example.id, STAMP: source.stamp, **example.labels}
        for name, payload in example.arrays.items():
            row |= {f"{name}_bytes": size_of(payload), f"{name}_shape": shape_of(payload)}
            self._arrays[name] = dtype_of(payload)
        row |= {f"{name}_values": np.asarray(example.arrays[name], float).ravel() for name in converted.indexed}
        row |= {SUMMARY_PREFIX + name: values.astype(float).ravel() for name, values in converted.summaries.items()}
        row |= {CHECKSUM_PREFIX + name: block_checksums(payload) for name, payload in example.arrays.items()}
        for name, value in row.items():
            self._columns[name].append(value)
        self.examples += 1
        if self.examples % _BATCH_ROWS == 0:
            self._end_batch()
        if self._target.has_transforms:
            self._fields_digests.append(source.fields_digest())
            self._changed_fields.append(converted.changed_fields)
        add_totals(self._totals, converted.totals)
        if converted.notes:
            self._notes.update(dict.fromkeys(converted.notes, 1))
            self._first_with = dict.fromkeys(converted.notes, example.id) | self._first_with

    def commit(self, split: str, layout: ExampleLayout | None) -> str:
        output, shard_format, _, settings_digest, has_transforms = self._target
        offsets, sidecars = self.writer.finish()
        stored = output.commit_by_content(self._draft, split, shard_format)
        side_files = [output.write(stored.name + suffix, content) for suffix, content in sidecars.items()]
        shard = Shard(**stored.model_dump(), split=split, examples=self.examples, sidecars=side_files)
        facts = ShardFacts(
            shard=shard,
            settings_digest=settings_digest,
            arrays=self._arrays,
            totals={name: values.tolist() for name, values in self._totals.items()},
            notes=self._notes,
            first_with=self._first_with,
            fields_digest=fields_digest(self._fields_digests) if has_transforms else None,
            changed_fields=fields_to_json(self._changed_fields) if any(self._changed_fields) else None,
            layout=layout,
        )
        self._end_batch()
        rows = pa.Table.from_batches(self._batches)
        for name, values in offsets.items():
            rows = rows.append_column(f"{name}_offset", pa.array(values, pa.int64()))
        save_receipt(output, facts, rows)
        return shard.name

    def _end_batch(self) -> None:
        """A shard of tiny examples has too many rows to keep as Python objects."""
        if columns := {name: pa.array(values, _type_of(values[0])) for name, values in self._columns.items()}:
            self._batches.append(pa.record_batch(columns))
        self._columns.clear()


def _type_of(value: Any) -> Any:
    # 64-bit offsets throughout: the text of a large corpus passes 2 GiB.
    if isinstance(value, np.ndarray):
        return pa.large_list(pa.from_numpy_dtype(value.dtype))
    return {str: pa.large_string(), int: pa.int64(), list: pa.large_list(pa.int64())}[type(value)]
