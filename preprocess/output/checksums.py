"""Adds checksums to the receipts of shards that were written without them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from feedline.errors import DataError
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import Receipt, load_receipts, save_receipt
from feedline.store.checksums import checksum_names, checksums_from_shard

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
