"""Turns the receipts of a dataset's shards into its index and manifest."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.config.splits import TRAIN
from feedline.errors import DataError
from feedline.preprocess.output.checksums import with_checksums
from feedline.preprocess.output.fields import with_fields
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import STAMP, Receipt
from feedline.preprocess.preprocessor import FitInput, Preprocessor, Totals, add_totals
from feedline.preprocess.sources.discovery import CHECK
from feedline.preprocess.sources.fields import FieldValues, fields_from_json
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.spill.arrow import in_batches, spilled_table, write_spilled_table
from feedline.preprocess.spill.containers import SpillingDict
from feedline.preprocess.spill.file import release_pages
from feedline.store.checksums import checksum_names, without_checksums
from feedline.store.fields import Fields
from feedline.store.index import SUMMARY_PREFIX
from feedline.store.manifest import Manifest


def write_index(
    output: Output,
    preprocessor: Preprocessor,
    receipts: list[Receipt],
    sources: SourceTable,
    fitted_earlier: dict[str, Any],
    fields_earlier: Fields | None,
    source_notes: Counter[str],
    **job_facts: Any,
) -> Manifest:
    """Commit the index and return the manifest that would publish it. `job_facts` are further manifest fields."""
    receipts = sorted(receipts, key=lambda receipt: (receipt.facts.shard.split, receipt.rows()["id"][0].as_py()))
    shards = [receipt.facts.shard for receipt in receipts]
    if len({(str(receipt.facts.arrays), *_compared(receipt.rows()).column_names) for receipt in receipts}) > 1:
        raise DataError(
            f"new examples have other keys or types than those in {output.folder}. Make them alike, or start anew."
        )
    receipts = with_checksums(output, receipts)
    table = _sorted_by_id(spilled_table(_rows_of(receipts)))
    splits = Counter[str]()
    for shard in shards:
        splits[shard.split] += shard.examples

    # A dataset with no train split, such as a test set, is fitted to all that it has.
    training = {TRAIN} if TRAIN in splits else set(splits)
    totals: Totals = {}
    notes = source_notes.copy()
    first_with = {note: name for receipt in reversed(receipts) for note, name in receipt.facts.first_with.items()}
    for receipt in receipts:
        for note, count in receipt.facts.notes.items():
            notes[f"{note}, such as {first_with[note]!r}" if note.startswith(CHECK) else note] += count
        if receipt.facts.shard.split in training:
            add_totals(totals, {name: np.array(values) for name, values in receipt.facts.totals.items()})
    is_train = np.array([shard.split in training for shard in shards])[table["shard"].to_numpy()]

    arrays = receipts[0].facts.arrays
    fingerprint = _fingerprint(_compared(table), arrays, [shard.split for shard in shards])
    # They come last, where `feedline verify --add-checksums` puts them too, and the kind never sees them.
    checksums = {name: table[name] for name in checksum_names(arrays)}
    table = without_checksums(table)
    table = with_fields(table, _fields_of(table, output, preprocessor, receipts, sources), fields_earlier, notes)
    fit = preprocessor.fit(FitInput(table, is_train, totals, fitted_earlier, notes))
    for name, column in (fit.columns | checksums).items():
        table = table.append_column(name, column)
    write_spilled_table(table, draft := output.draft())
    return Manifest(
        format_version=preprocessor.format_version,
        kind=preprocessor.kind,
        fingerprint=fingerprint,
        splits=dict(sorted(splits.items(), key=lambda item: (item[0] != TRAIN, item[0]))),
        arrays=arrays,
        fitted=fit.fitted,
        notes=dict(sorted(notes.items())) | fit.notes,
        index=output.commit_by_content(draft, "index", "feather"),
        shards=shards,
        **job_facts,
    )


def _compared(table: Any) -> Any:
    """Without the summaries and checksums, which depend on the release that wrote a shard."""
    table = without_checksums(table)
    return table.drop_columns([name for name in table.column_names if name.startswith(SUMMARY_PREFIX)])


def _rows_of(receipts: list[Receipt]) -> Iterator[Any]:
    """Those of each shard, with its number. A summary that only some shards have is null in the others."""
    schema = pa.unify_schemas([receipt.rows().schema for receipt in receipts])
    for number, receipt in enumerate(receipts):
        rows = pa.concat_tables([schema.empty_table(), receipt.rows()], promote_options="default")
        yield rows.drop_columns(STAMP).append_column("shard", pa.array(np.full(len(rows), number)))


def _sorted_by_id(table: Any) -> Any:
    order = pc.sort_indices(table["id"].chunk(0), memory_pool=pa.system_memory_pool())
    release_pages()
    return spilled_table(table.take(rows) for rows in in_batches(order))


def _fields_of(
    table: Any, output: Output, preprocessor: Preprocessor, receipts: list[Receipt], sources: SourceTable
) -> Iterator[FieldValues]:
    """The fields of each row, after the user's transforms. Nothing if no example has any."""
    changed = SpillingDict[FieldValues]()
    replaced: dict[str, FieldValues] = {}
    for receipt in receipts:
        facts = receipt.facts
        if facts.changed_fields:
            changed.update(zip(receipt.rows()["id"].to_pylist(), fields_from_json(facts.changed_fields), strict=True))
        elif preprocessor.transforms and facts.fields_digest is None:
            replaced |= preprocessor.fields_in_shard(output.folder / facts.shard.name, receipt.rows(), facts.arrays)
    if not (changed or replaced or sources.has_fields().any()):
        return
    # Both are sorted by id, and the index lacks those that were rejected.
    unread = iter(sources)
    for example_id in (each for ids in in_batches(table["id"]) for each in ids.to_pylist()):
        listed = next(source for source in unread if source.id == example_id).fields
        yield replaced[example_id] if example_id in replaced else {**listed, **changed.get(example_id, {})}


def _fingerprint(table: Any, arrays: dict[str, str], split_of_shard: list[str]) -> str:
    """Leaves out where and how arrays are stored, so that a state outlives a change of format or shard size."""
    placement = {"shard", *(f"{name}_{part}" for name in arrays for part in ("offset", "bytes", "shape", "values"))}
    labels = [name for name in table.column_names if name not in placement]
    running = hashlib.sha256()
    for batch in in_batches(table):
        splits = map(split_of_shard.__getitem__, batch["shard"].to_pylist())
        for row in zip(*batch.select(labels).to_pydict().values(), splits, strict=True):
            running.update(("\0".join(map(str, row)) + "\n").encode())
    return running.hexdigest()[:16]
