"""Turns the receipts of a dataset's shards into its index and manifest."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.config.splits import TRAIN
from feedline.errors import DataError
from feedline.preprocess.output.checksums import with_checksums
from feedline.preprocess.output.fields import with_fields
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import STAMP, Receipt
from feedline.preprocess.preprocessor import FitInput, Preprocessor, Totals, add_totals
from feedline.preprocess.sources.discovery import CHECK, Source
from feedline.preprocess.sources.fields import FieldValues, fields_from_json
from feedline.store.checksums import checksum_names, without_checksums
from feedline.store.fields import Fields
from feedline.store.index import SUMMARY_PREFIX, write_table
from feedline.store.manifest import Manifest


def write_index(
    output: Output,
    preprocessor: Preprocessor,
    receipts: list[Receipt],
    sources: Iterable[Source],
    fitted_earlier: dict[str, Any],
    fields_earlier: Fields | None,
    source_notes: Counter[str],
    **job_facts: Any,
) -> Manifest:
    """Commit the index and return the manifest that would publish it. `job_facts` are further manifest fields."""
    receipts = sorted(receipts, key=lambda receipt: (receipt.facts.shard.split, receipt.rows["id"][0].as_py()))
    shards = [receipt.facts.shard for receipt in receipts]
    numbers = np.repeat(np.arange(len(shards)), [shard.examples for shard in shards])
    if len({(str(receipt.facts.arrays), *_compared(receipt.rows).column_names) for receipt in receipts}) > 1:
        raise DataError(
            f"new examples have other keys or types than those in {output.folder}. Make them alike, or start anew."
        )
    receipts = with_checksums(output, receipts)
    table = pa.concat_tables([receipt.rows for receipt in receipts], promote_options="default")
    table = table.drop_columns(STAMP)
    table = table.append_column("shard", pa.array(numbers)).sort_by("id")
    split_of_row = np.array([shard.split for shard in shards], object)[table["shard"].to_numpy()]

    # A dataset with no train split, such as a test set, is fitted to all that it has.
    training = {TRAIN} if TRAIN in split_of_row else set(split_of_row)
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
    fingerprint = _fingerprint(_compared(table), arrays, split_of_row)
    # They come last, where `feedline verify --add-checksums` puts them too, and the kind never sees them.
    checksums = {name: table[name] for name in checksum_names(arrays)}
    table = without_checksums(table)
    table = with_fields(table, _fields_by_id(output, preprocessor, receipts, sources), fields_earlier, notes)
    fit = preprocessor.fit(FitInput(table, is_train, totals, fitted_earlier, notes))
    for name, column in (fit.columns | checksums).items():
        table = table.append_column(name, column)
    write_table(table, draft := output.draft())
    return Manifest(
        format_version=preprocessor.format_version,
        kind=preprocessor.kind,
        fingerprint=fingerprint,
        splits=dict(sorted(Counter(split_of_row).items(), key=lambda item: (item[0] != TRAIN, item[0]))),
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


def _fields_by_id(
    output: Output, preprocessor: Preprocessor, receipts: list[Receipt], sources: Iterable[Source]
) -> dict[str, FieldValues]:
    """The fields of the examples that have any, after the user's transforms."""
    fields = {source.id: source.fields for source in sources if source.fields}
    for receipt in receipts:
        facts = receipt.facts
        if facts.changed_fields:
            for example_id, changed in zip(
                receipt.rows["id"].to_pylist(), fields_from_json(facts.changed_fields), strict=True
            ):
                fields[example_id] = {**fields.get(example_id, {}), **changed}
        elif preprocessor.transforms and facts.fields_digest is None:
            fields |= preprocessor.fields_in_shard(output.folder / facts.shard.name, receipt.rows, facts.arrays)
    return fields


def _fingerprint(table: Any, arrays: dict[str, str], splits: Any) -> str:
    """Leaves out where and how arrays are stored, so that a state outlives a change of format or shard size."""
    placement = {"shard", *(f"{name}_{part}" for name in arrays for part in ("offset", "bytes", "shape", "values"))}
    labels = table.drop_columns(list(placement & set(table.column_names))).append_column("split", pa.array(splits))
    running = hashlib.sha256()
    for batch in labels.to_batches(max_chunksize=1024):
        for row in zip(*batch.to_pydict().values(), strict=True):
            running.update(("\0".join(map(str, row)) + "\n").encode())
    return running.hexdigest()[:16]
