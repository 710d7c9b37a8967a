"""A receipt says what a finished shard holds and what it was made from, so that a later job can keep the shard.

Receipts are a cache: without them a job converts everything again, and no reader ever opens one.
"""

from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from feedline.preprocess.output.folder import DAMAGED, RECEIPTS, Output
from feedline.preprocess.sources.discovery import Source
from feedline.store.index import read_table, write_table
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


class Receipt(NamedTuple):
    facts: ShardFacts
    rows: Any
    """The shard's rows of the index, and each source's stamp."""

    @property
    def stamps(self) -> list[str]:
        return list(self.rows[STAMP].to_pylist())

    def save(self, output: Output) -> None:
        write_table(self.rows.replace_schema_metadata({"facts": self.facts.model_dump_json()}), draft := output.draft())
        output.put(draft, f"{RECEIPTS}/{self.facts.shard.name}{_SUFFIX}")


class Inventory(NamedTuple):
    """The shards made under these settings whose sources are all unchanged, and still in the same split."""

    published: list[Receipt]
    unpublished: list[Receipt]
    damaged: list[Receipt]
    """Published, and to be made again."""


def count_examples(receipts: list[Receipt]) -> int:
    return sum(receipt.facts.shard.examples for receipt in receipts)


def take_inventory(
    output: Output, settings_digest: str, sources: Mapping[str, Source], manifest: Manifest | None
) -> Inventory:
    """Find the shards that can be kept. `sources` are by their stamps."""
    current = {shard.name for shard in manifest.shards} if manifest else set()
    # Receipts first: another part may add a shard, and then its receipt, at any time.
    names = [name.removesuffix(_SUFFIX) for name in output.sizes(RECEIPTS)]
    sizes = output.sizes()
    suspects = output.sizes(DAMAGED).keys()
    inventory = Inventory([], [], [])
    covered = set[str]()
    # Superseded shards may overlap the published ones, which go first.
    for receipt in load_receipts(output, sorted(names, key=lambda name: name not in current)):
        shard = receipt.facts.shard
        stamps = receipt.stamps
        if receipt.facts.settings_digest != settings_digest or not all(
            stamp in sources and sources[stamp].split == shard.split and stamp not in covered for stamp in stamps
        ):
            continue
        if _is_intact(output, shard, sizes, suspects):
            (inventory.published if shard.name in current else inventory.unpublished).append(receipt)
        elif shard.name in current:
            inventory.damaged.append(receipt)
        else:
            continue
        covered.update(stamps)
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
