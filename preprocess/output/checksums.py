"""Takes checksums from shards that were written without them, for their receipts or for a published index."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import Receipt, load_receipts, save_receipt
from feedline.store.checksums import checksum_names, checksums_from_shard
from feedline.store.index import write_table
from feedline.store.manifest import MANIFEST, RESTORE_ADVICE, Shard, read_manifest
from feedline.store.recovery import rebuild_advice

# Each is held in memory whole.
_SHARDS_AT_ONCE = 4


def with_checksums(output: Output, receipts: list[Receipt]) -> list[Receipt]:
    """The receipts in the same order, all with checksums. Those that lacked them are saved, so a shard is read once."""
    with ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
        completed = list(threads.map(partial(_completed, output), receipts))
    damaged = [old.facts.shard.name for old, new in zip(receipts, completed, strict=True) if new is None]
    if damaged:
        output.mark_damaged(damaged)
        others = f", and so are {len(damaged) - 1:,} more shards" if len(damaged) > 1 else ""
        raise DataError(
            f"{output.folder / damaged[0]} is damaged{others}: its checksum does not match. "
            "Run `feedline preprocess` again, which now rebuilds what is damaged."
        )
    return list(filter(None, completed))


def _completed(output: Output, receipt: Receipt) -> Receipt | None:
    facts = receipt.facts
    rows = receipt.rows()
    if set(checksum_names(facts.arrays)) <= set(rows.column_names):
        return receipt
    columns = checksums_from_shard((output.folder / facts.shard.name).read_bytes(), facts.shard, rows, facts.arrays)
    if columns is None:
        return None
    for name, column in columns.items():
        rows = rows.append_column(name, column)
    save_receipt(output, facts, rows)
    return load_receipts(output, [facts.shard.name])[0]


def add_checksums(output: Output) -> bool:
    """Publish an index with checksums, which needs no source and no receipts. False if it has them already.

    The caller holds the dataset's lock.
    """
    manifest = read_manifest(output.folder)
    index = output.published_index(manifest)
    if index is None:
        raise DataError(f"{output.folder / manifest.index.name} is damaged or missing. {RESTORE_ADVICE}")
    names = checksum_names(manifest.arrays)
    if all(name in index for name in names):
        return False
    places = pa.table(
        {key: index.columns[key] for array in manifest.arrays for key in (f"{array}_offset", f"{array}_bytes")}
    )
    by_shard = np.argsort(index.numbers("shard"), kind="stable")
    rows_of_shards = np.split(by_shard, np.cumsum([shard.examples for shard in manifest.shards])[:-1])

    def take(shard: Shard, rows: Any) -> Any:
        path = output.folder / shard.name
        columns = checksums_from_shard(path.read_bytes(), shard, places.take(rows), manifest.arrays)
        if columns is None:
            raise DataError(f"{path} is damaged: its checksum does not match. {rebuild_advice(output.folder)}")
        return pa.table(columns)

    with ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
        checksums = pa.concat_tables(threads.map(take, manifest.shards, rows_of_shards)).take(np.argsort(by_shard))
    write_table(pa.table(index.columns | {name: checksums[name] for name in names}), draft := output.draft())
    manifest = manifest.model_copy(update={"index": output.commit_by_content(draft, "index", "feather")})
    # Not `publish`, which would also drop what unfinished parts of a job have left.
    output.write(MANIFEST, manifest.model_dump_json(indent=1).encode())
    return True
