"""A receipt says what a finished shard holds and what it was made from, so that a later job can keep the shard.

Receipts are a cache: without them a job converts everything again, and no reader ever opens one.
"""

from collections.abc import Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from feedline.preprocess.output.folder import DAMAGED, RECEIPTS, Output
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.discovery import Source, digest
from feedline.preprocess.sources.fields import GROUP_FIELDS
from feedline.store.index import SUMMARY_PREFIX, read_table, write_table
from feedline.store.manifest import Manifest, Shard

STAMP = "source_stamp"
_SUFFIX = ".receipt"
_LOADS_AT_ONCE = 16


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


class Receipt(NamedTuple):
    facts: ShardFacts
    rows: Any
    """The shard's rows of the index, and each source's stamp."""

    @property
    def stamps(self) -> list[str]:
        return list(self.rows[STAMP].to_pylist())

    def has_summaries(self, names: Iterable[str]) -> bool:
        return all(SUMMARY_PREFIX + name in self.rows.column_names for name in names)

    def save(self, output: Output) -> None:
        write_table(
            self.rows.replace_schema_metadata({"facts": self.facts.model_dump_json(exclude_none=True)}),
            draft := output.draft(),
        )
        output.put(draft, f"{RECEIPTS}/{self.facts.shard.name}{_SUFFIX}")


class Inventory(NamedTuple):
    """The shards made under these settings whose sources are all unchanged, and still in the same split."""

    published: list[Receipt]
    unpublished: list[Receipt]
    damaged: list[Receipt]
    """Published, and to be made again."""
    sources: dict[str, Source]
    """All of them, by id, with the speaker and subject that shards hold as labels. Any correction is a field."""


def count_examples(receipts: list[Receipt]) -> int:
    return sum(receipt.facts.shard.examples for receipt in receipts)


def fields_digest(sources: Iterable[Source]) -> str:
    return digest([source.fields_digest() for source in sources])


def take_inventory(
    output: Output,
    settings_digest: str,
    sources: list[Source],
    manifest: Manifest | None,
    preprocessor: Preprocessor,
    *,
    refit: bool = False,
) -> Inventory:
    """Find the shards that can be kept."""
    required = preprocessor.summary_names if refit else ()
    current = {shard.name for shard in manifest.shards} if manifest else set()
    # Receipts first: another part may add a shard, and then its receipt, at any time.
    names = [name.removesuffix(_SUFFIX) for name in output.sizes(RECEIPTS)]
    sizes = output.sizes()
    suspects = output.sizes(DAMAGED).keys()
    by_id = {source.id: source for source in sources}
    inventory = Inventory([], [], [], by_id)
    covered = set[str]()
    groups: list[str] | None = None  # Which of speaker and subject the kept shards hold.
    # Superseded shards may overlap the published ones, which go first.
    for receipt in load_receipts(output, sorted(names, key=lambda name: name not in current)):
        shard = receipt.facts.shard
        if receipt.facts.settings_digest != settings_digest or not receipt.has_summaries(required):
            continue
        members = _sources_of(receipt, by_id, preprocessor)
        if not members or any(source.id in covered for source in members):
            continue
        if not preprocessor.transforms and groups not in (None, _groups_of(members[0])):
            continue
        if _is_intact(output, shard, sizes, suspects):
            (inventory.published if shard.name in current else inventory.unpublished).append(receipt)
        elif shard.name in current:
            inventory.damaged.append(receipt)
        else:
            continue
        groups = _groups_of(members[0])
        covered.update(source.id for source in members)
        by_id.update((source.id, source) for source in members)
    if groups is not None and not preprocessor.transforms:  # All shards of a dataset have the same columns.
        for source in sources:
            if source.id not in covered and set(_groups_of(source)) != set(groups):
                by_id[source.id] = _with_groups(source, {name: source.labels.get(name, "") for name in groups})
    return inventory


def load_receipts(output: Output, shard_names: list[str]) -> list[Receipt]:
    """The receipts of these shards, memory-mapped. A damaged one is left out."""

    def load(name: str) -> Receipt | None:
        try:
            table = read_table(output.on_disk(f"{RECEIPTS}/{name}{_SUFFIX}"))
            table.validate(full=True)
            facts = ShardFacts.model_validate_json(table.schema.metadata[b"facts"])
        except (ValueError, KeyError, TypeError, FileNotFoundError, pa.ArrowException):
            return None
        return Receipt(facts, table.replace_schema_metadata())

    with ThreadPoolExecutor(_LOADS_AT_ONCE) as threads:
        return list(filter(None, threads.map(load, shard_names)))


def _sources_of(receipt: Receipt, by_id: Mapping[str, Source], preprocessor: Preprocessor) -> list[Source]:
    """The sources that the shard was made from, or none if one of them has changed by more than its fields."""
    rows = receipt.rows
    stored = {name: rows[name].to_pylist() for name in rows.column_names if name in GROUP_FIELDS}
    members = []
    for row, (example_id, stamp) in enumerate(zip(rows["id"].to_pylist(), receipt.stamps, strict=True)):
        source = by_id.get(example_id)
        if source is None or source.split != receipt.facts.shard.split:
            return []
        if source.stamp != stamp:
            if not preprocessor.transforms:
                source = _with_groups(source, {name: values[row] for name, values in stored.items()})
            if source.stamp != stamp and not (source := _form_with(source, stamp)):
                return []
        members.append(source)
    if not preprocessor.transforms:
        return members
    # What a transform makes of an example may depend on its fields.
    if receipt.facts.fields_digest is None:
        return [] if any(map(preprocessor.listed_fields, members)) else members
    return members if receipt.facts.fields_digest == fields_digest(members) else []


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
