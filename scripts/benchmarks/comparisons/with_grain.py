"""Grain on uncompressed ArrayRecord, with threads or processes as its performance guide advises."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from comparisons.definitions import Variants
from comparisons.inputs import MELS, Inputs

_EPOCHS = 10**6  # Endless parts cannot be mixed.


def stored_features(inputs: Inputs) -> Variants:
    folder = inputs.cached("grain", functools.partial(_write, inputs))
    bucket_ids = inputs.bucket_ids()

    def start(threads: int, processes: int) -> Any:
        parts = []
        weights = []
        for number, (rows, frames) in enumerate(inputs.buckets()):
            records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(folder / str(number))))
            parts.append(
                records.shuffle(seed=number).repeat(_EPOCHS).batch(rows, batch_fn=functools.partial(_padded, frames))
            )
            weights.append(np.count_nonzero(bucket_ids == number) / rows)
        reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        batches = grain.MapDataset.mix(parts, weights).to_iter_dataset(reading)
        return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=processes)) if processes else batches

    return {
        f"{threads} threads, {processes} processes": functools.partial(start, threads, processes)
        for threads, processes in ((0, 0), (2, 0), (4, 0), (0, 2))
    }


def _padded(frames: int, records: Sequence[bytes]) -> dict[str, Any]:
    lengths = np.array([np.frombuffer(record, np.int32, 2) for record in records])
    features = np.zeros((len(records), frames * MELS), np.float16)
    tokens = np.zeros((len(records), lengths[:, 1].max()), np.int32)
    for slot, (record, (length, count)) in enumerate(zip(records, lengths.tolist(), strict=True)):
        tokens[slot, :count] = np.frombuffer(record, np.int32, count, 8)
        features[slot, : length * MELS] = np.frombuffer(record, np.float16, offset=8 + 4 * count)
    batch = {"features": features.reshape(len(records), frames, MELS), "feature_lengths": lengths[:, 0].copy()}
    return batch | {"tokens": tokens, "token_lengths": lengths[:, 1].copy()}


def _write(inputs: Inputs, folder: Path) -> None:
    folder.mkdir()
    bucket_ids = inputs.bucket_ids()
    writers = [
        ArrayRecordWriter(str(folder / str(n)), "group_size:1,uncompressed") for n in range(bucket_ids.max() + 1)
    ]
    for bucket, (features, tokens) in zip(bucket_ids, inputs.utterances(), strict=True):
        writers[bucket].write(np.array([len(features), len(tokens), *tokens], np.int32).tobytes() + features.tobytes())
    for writer in writers:
        writer.close()
