"""Whisper's own extractor on FLAC files. As in feedline, the text is tokenised once, before the timing."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile
import torch
import transformers

from comparisons.definitions import Variants
from comparisons.inputs import WHISPER, WHISPER_ROWS, Inputs


def whisper(inputs: Inputs) -> Variants:
    torch.set_num_threads(1)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    files = sorted(inputs.corpus().glob("*.flac"))
    labels = processor.tokenizer([path.with_suffix(".txt").read_text() for path in files]).input_ids
    short_enough = [row for row, path in enumerate(files) if soundfile.info(path).duration <= 30]
    extract = functools.partial(processor.feature_extractor, sampling_rate=16000, return_tensors="np")

    def start(together: bool) -> Iterator[dict[str, Any]]:
        random = np.random.default_rng(0)
        while True:
            rows = random.choice(short_enough, WHISPER_ROWS)
            audio = [soundfile.read(files[row], dtype="float32")[0] for row in rows]
            parts = [extract(each).input_features for each in ([audio] if together else audio)]
            padded = np.full((len(rows), max(len(labels[row]) for row in rows) - 1), -100)
            for slot, row in enumerate(rows):
                padded[slot, : len(labels[row]) - 1] = labels[row][1:]
            yield {"input_features": parts[0] if together else np.concatenate(parts), "labels": padded, "index": rows}

    return {"a batch at once": functools.partial(start, True), "one at a time": functools.partial(start, False)}
