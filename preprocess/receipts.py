"""A receipt says what a finished shard holds and what it was made from, so that a later job can keep the shard.

Receipts are a cache: without them a job converts everything again, and no reader ever opens one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from feedline.preprocess.output import Output
from feedline.preprocess.recipe import Totals
from feedline.store.atomic import commit
from feedline.store.index import read_table, write_table
from feedline.store.manifest import Manifest, Shard

STAMP = "source_stamp"


class ShardFacts(BaseModel):
    shard: Shard
    settings_digest: str
    arrays: dict[str, str]
    totals: dict[str, list[float]]
    notes: dict[str, int]
    first_with: dict[str, str]
    """For each note, the id of an example that has it."""


@dataclass(frozen=True)
class Receipt:
    facts: ShardFacts
    rows: Any
    """The shard's rows of the index, and each source's stamp."""

    @property
    def totals(self) -> Totals:
        return {name: np.array(values) for name, values in self.facts.totals.items()}

    @property
    def stamps(self) -> list[str]:
        return list(self.rows[STAMP].to_pylist())

    def save(self, output: Output) -> "Receipt":
        """Returns the saved copy, which is mapped and so takes no memory."""
        draft, path = output.draft("receipt"), output.receipt_path(self.facts.shard.name)
        write_table(self.rows.replace_schema_metadata({"facts": self.facts.model_dump_json()}), draft)
        commit(draft, path)
        return _load(path)


def reusable_receipts(
    output: Output, settings_digest: str, split_by_stamp: Mapping[str, str], published: Manifest | None
) -> list[Receipt]:
    """Intact shards, made under these settings, whose sources are all unchanged and still in the same split."""
    receipts = []
    for path in output.receipt_paths():
        try:
            receipts.append(_load(path))
        except (ValueError, KeyError, TypeError, pa.ArrowException):
            path.unlink()
    # Superseded shards may overlap the published ones, which go first.
    current = {shard.name for shard in published.shards} if published else set()
    receipts.sort(key=lambda receipt: receipt.facts.shard.name not in current)

    kept: list[Receipt] = []
    covered: set[str] = set()
    for receipt in receipts:
        shard, stamps = receipt.facts.shard, receipt.stamps
        if (
            receipt.facts.settings_digest == settings_digest
            and all(split_by_stamp.get(stamp) == shard.split and stamp not in covered for stamp in stamps)
            and _is_intact(output, shard)
        ):
            kept.append(receipt)
            covered.update(stamps)
    return kept


def _load(path: Path) -> Receipt:
    table = read_table(path)
    table.validate(full=True)
    return Receipt(ShardFacts.model_validate_json(table.schema.metadata[b"facts"]), table.replace_schema_metadata())


def _is_intact(output: Output, shard: Shard) -> bool:
    files = (shard, *shard.sidecars)
    if any(file.fault(output.folder) for file in files):
        return False
    # Reading every shard again would take hours on a large corpus, so only those written to since are checked.
    finished = output.receipt_path(shard.name).stat().st_mtime_ns
    touched = (file for file in files if (output.folder / file.name).stat().st_mtime_ns > finished)
    return not any(file.fault(output.folder, checksum=True) for file in touched)
