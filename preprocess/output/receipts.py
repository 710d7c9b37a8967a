"""A receipt says what a finished shard holds and what it was made from, so that a later job can keep the shard.

Receipts are a cache: without them a job converts everything again, and no reader ever opens one.
"""

from collections.abc import Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from feedline.preprocess.output.folder import DAMAGED, RECEIPTS, Output
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.fields import GROUP_FIELDS
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.source_table import Rows, SourceTable
from feedline.store.index import SUMMARY_PREFIX, read_table, write_table
from feedline.store.manifest import Manifest, Shard

STAMP = "source_stamp"
_SUFFIX = ".receipt"
_LOADS_AT_ONCE = 16

ExampleLayout = tuple[str, dict[str, str]]
"""The id of a task's first example, and what it has under each key. All the others must have the same."""


class ShardFacts(BaseModel):
    shard: Shard
    settings_digest: str
    arrays: dict[str, str]
    totals: dict[str, list[float]]
    notes: dict[str, int]
    first_with: dict[str, str]
    """For each note, the id of an example that has it."""
    fields_digest: str | None = None
    """Of the fields that transforms were given. None without transforms, and from releases that had no fields."""
    changed_fields: str | None = None
    """JSON: for each example, the fields that transforms set."""
    layout: ExampleLayout | None = None


class Receipt(NamedTuple):
    facts: ShardFacts
    path: Path
    """On this machine."""

    def rows(self) -> Any:
        """The shard's rows of the index, and each source's stamp. Those of all shards may not fit in memory."""
        return read_table(self.path).replace_schema_metadata()

    def stamps(self) -> NDArray[np.uint64]:
        """As `SourceTable.stamps` has them."""
        return np.frombuffer(bytes.fromhex("".join(self.rows()[STAMP].to_pylist())), ">u8").astype(np.uint64)

    def has_summaries(self, names: Iterable[str]) -> bool:
        return all(SUMMARY_PREFIX + name in self.rows().column_names for name in names)


class Inventory(NamedTuple):
    """The shards made under these settings whose sources are all unchanged, and still in the same split."""

    published: list[Receipt]
    unpublished: list[Receipt]
    damaged: list[tuple[Receipt, Rows]]
    """Published, and to be made again from these rows of `sources`."""
    sources: SourceTable
    """All of them, with the speaker and subject that shards hold as labels. Any correction is a field."""
    is_published: NDArray[np.bool_]
    """For each source, whether it is in a published shard, damaged or not."""


def save_receipt(output: Output, facts: ShardFacts, rows: Any) -> None:
    draft = output.draft()
    write_table(rows.replace_schema_metadata({"facts": facts.model_dump_json(exclude_none=True)}), draft)
    output.put(draft, f"{RECEIPTS}/{facts.shard.name}{_SUFFIX}")


def shards_with_receipts(output: Output) -> list[str]:
    return [name.removesuffix(_SUFFIX) for name in output.sizes(RECEIPTS)]


def count_examples(receipts: list[Receipt]) -> int:
    return sum(receipt.facts.shard.examples for receipt in receipts)


def fields_digest(of_each_source: Iterable[str]) -> str:
    return digest(list(of_each_source))


def take_inventory(
    output: Output,
    settings_digest: str,
    sources: SourceTable,
    manifest: Manifest | None,
    preprocessor: Preprocessor,
    *,
    refit: bool = False,
) -> Inventory:
    """Find the shards that can be kept. `sources` are sorted by id."""
    required = preprocessor.summary_names if refit else ()
    current = {shard.name for shard in manifest.shards} if manifest else set()
    # Receipts first: another part may add a shard, and then its receipt, at any time.
    names = shards_with_receipts(output)
    sizes = output.sizes()
    suspects = output.sizes(DAMAGED).keys()
    sources = sources[:]
    inventory = Inventory([], [], [], sources, np.zeros(len(sources), bool))
    is_covered = np.zeros(len(sources), bool)
    by_stamp = _StampIndex(sources)
    groups: list[str] | None = None  # Which of speaker and subject the kept shards hold.
    # Superseded shards may overlap the published ones, which go first.
    for receipt in load_receipts(output, sorted(names, key=lambda name: name not in current)):
        shard = receipt.facts.shard
        if receipt.facts.settings_digest != settings_digest or not receipt.has_summaries(required):
            continue
        members = _members_of(receipt, sources, by_stamp, preprocessor)
        if not members or is_covered[members.rows].any():
            continue
        own_groups = _groups_of(members.source_at(int(members.rows[0]), sources))
        if not preprocessor.transforms and groups not in (None, own_groups):
            continue
        if _is_intact(output, shard, sizes, suspects):
            (inventory.published if shard.name in current else inventory.unpublished).append(receipt)
        elif shard.name in current:
            inventory.damaged.append((receipt, members.rows))
        else:
            continue
        groups = own_groups
        is_covered[members.rows] = True
        inventory.is_published[members.rows] = shard.name in current
        for row, source in members.other_forms.items():
            sources[row] = source
    if groups is not None and not preprocessor.transforms:  # All shards of a dataset have the same columns.
        differs = np.any([sources.has_label(name) != (name in groups) for name in GROUP_FIELDS], axis=0)
        for row in np.flatnonzero(differs & ~is_covered).data:
            source = sources[row]
            sources[row] = _with_groups(source, {name: source.labels.get(name, "") for name in groups})
    return inventory


def intact_receipts(output: Output, shard_names: list[str], settings_digest: str) -> list[Receipt]:
    """Of those of these shards that were made under these settings, and are whole."""
    sizes = output.sizes()
    receipts = (each for each in load_receipts(output, shard_names) if each.facts.settings_digest == settings_digest)
    return [receipt for receipt in receipts if _is_intact(output, receipt.facts.shard, sizes, ())]


def load_receipts(output: Output, shard_names: list[str]) -> list[Receipt]:
    """The receipts of these shards. A damaged one is left out."""

    def load(name: str) -> Receipt | None:
        try:
            table = read_table(path := output.on_disk(f"{RECEIPTS}/{name}{_SUFFIX}"))
            table.validate(full=True)
            facts = ShardFacts.model_validate_json(table.schema.metadata[b"facts"])
            receipt = Receipt(facts, path)
            receipt.stamps()
        except (ValueError, KeyError, TypeError, FileNotFoundError, pa.ArrowException):
            return None
        return receipt

    with ThreadPoolExecutor(_LOADS_AT_ONCE) as threads:
        return list(filter(None, threads.map(load, shard_names)))


class _StampIndex:
    def __init__(self, sources: SourceTable) -> None:
        stamps = sources.stamps()
        self._rows = np.argsort(stamps)
        self._stamps = stamps[self._rows]
        self._splits = sources.split_numbers()
        self._split_names = list(sources.split_names)

    def rows_of(self, stamps: NDArray[np.uint64]) -> Rows:
        """-1 where no source has the stamp."""
        places = np.minimum(np.searchsorted(self._stamps, stamps), len(self._stamps) - 1)
        return np.where(self._stamps[places] == stamps, self._rows[places], -1)

    def are_in_split(self, rows: Rows, name: str) -> bool:
        return name in self._split_names and bool((self._splits[rows] == self._split_names.index(name)).all())


class _Members(NamedTuple):
    """The sources that a shard was made from."""

    rows: Rows
    other_forms: dict[int, Source]
    """By row, those that have the shard's stamp only in another form."""

    def source_at(self, row: int, sources: SourceTable) -> Source:
        return self.other_forms.get(row) or sources[row]


def _members_of(
    receipt: Receipt, sources: SourceTable, by_stamp: _StampIndex, preprocessor: Preprocessor
) -> _Members | None:
    """None if one of them has changed by more than its fields."""
    if not sources:
        return None
    stored = receipt.rows()
    members = _Members(by_stamp.rows_of(receipt.stamps()), {})
    groups = [name for name in stored.column_names if name in GROUP_FIELDS]
    for place in np.flatnonzero(members.rows < 0).data:
        if (row := sources.find(stored["id"][place].as_py())) is None:
            return None
        source = sources[row]
        stamp = stored[STAMP][place].as_py()
        if not preprocessor.transforms:
            source = _with_groups(source, {name: stored[name][place].as_py() for name in groups})
        if not (form := source if source.stamp == stamp else _form_with(source, stamp)):
            return None
        members.rows[place] = row
        members.other_forms[row] = form
    if not by_stamp.are_in_split(members.rows, receipt.facts.shard.split):
        return None
    if not preprocessor.transforms:
        return members
    # What a transform makes of an example may depend on its fields.
    given = (members.source_at(row, sources) for row in members.rows.data)
    if receipt.facts.fields_digest is None:
        return None if any(map(preprocessor.listed_fields, given)) else members
    return members if receipt.facts.fields_digest == fields_digest(map(Source.fields_digest, given)) else None


def _form_with(source: Source, stamp: str) -> Source | None:
    return next((form for form in source.earlier_forms() if form.stamp == stamp), None)


def _groups_of(source: Source) -> list[str]:
    return sorted(name for name in source.labels if name in GROUP_FIELDS)


def _with_groups(source: Source, groups: dict[str, str]) -> Source:
    """The example with this speaker and subject in its shard. Its own become fields, which the index prefers."""
    own = {name: source.labels.get(name) for name in GROUP_FIELDS if source.labels.get(name) != groups.get(name)}
    labels = {name: value for name, value in source.labels.items() if name not in GROUP_FIELDS} | groups
    return replace(source, labels=labels, fields={**own, **source.fields})


def _is_intact(output: Output, shard: Shard, sizes: Mapping[str, int], suspects: Container[str]) -> bool:
    files = (shard, *shard.sidecars)
    folder = output.folder
    if any(sizes.get(file.name) != file.bytes for file in files):
        return False
    # Reading every shard again would take hours on a large corpus, so only those in doubt are checked.
    doubtful = [file for file in files if file.name in suspects]
    if isinstance(folder, Path):
        finished = (folder / RECEIPTS / f"{shard.name}{_SUFFIX}").stat().st_mtime_ns
        doubtful += [file for file in files if (folder / file.name).stat().st_mtime_ns > finished]
    return not any(file.fault(folder, checksum=True) for file in doubtful)
