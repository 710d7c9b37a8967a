"""Lhotse, with uncompressed features, which it reads and writes more quickly than its default of lilcom."""

import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lhotse
import torch
from lhotse.dataset import CutMix, DynamicBucketingSampler, K2SpeechRecognitionDataset, SpecAugment
from lhotse.dataset.collation import collate_features

from comparisons.definitions import Variants
from comparisons.inputs import BATCH_SECONDS, BUCKETS, FRAMES_PER_SECOND, MELS, Inputs
from comparisons.outputs import Job

# As its documentation asks. The variables reach any process that it starts.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


class _FeaturesOnly:
    """Less than its speech dataset does: no validation, and no text."""

    def __getitem__(self, cuts: Any) -> dict[str, Any]:
        features, lengths = collate_features(cuts)
        return {"inputs": features, "supervisions": {"num_frames": lengths}}


def stored_features(inputs: Inputs) -> Variants:
    cuts = _stored(inputs, "lhotse", lambda: (values for values, _ in inputs.utterances()))

    def start(dataset: Any, workers: int) -> Iterator[Any]:
        for batch in torch.utils.data.DataLoader(dataset(), None, sampler=_sampler(cuts), num_workers=workers):
            yield {"features": batch["inputs"], "feature_lengths": batch["supervisions"]["num_frames"]}

    datasets = {"K2SpeechRecognitionDataset": K2SpeechRecognitionDataset, "collate_features alone": _FeaturesOnly}
    return {
        f"{name}, {workers} workers": functools.partial(start, datasets[name], workers)
        for name, workers in itertools.product(datasets, (0, 1, 2))
    }


def icefall(inputs: Inputs) -> Variants:
    """As icefall's data module sets it up. Its copies at other speeds are only further utterances."""
    sources = {
        "speech": lambda: (values.astype("f") for values, _ in inputs.utterances()),
        "noises": lambda: (example["features"] for example in inputs.noises().prepare()),
    }
    cuts, noises = (_stored(inputs, f"lhotse-{name}-float32", features) for name, features in sources.items())
    noises = noises.drop_supervisions().to_eager()

    def start(pad_to_longest: bool) -> Iterator[Any]:
        dataset = K2SpeechRecognitionDataset(
            cut_transforms=[CutMix(noises, p=0.5, snr=(10, 20), preserve_id=True, pad_to_longest=pad_to_longest)],
            input_transforms=[SpecAugment(time_warp_factor=80, num_frame_masks=10)],
        )
        for chosen in _sampler(cuts):
            batch = dataset[chosen]
            yield {"features": batch["inputs"], "feature_lengths": batch["supervisions"]["num_frames"]}

    return {f"pad_to_longest={choice}": functools.partial(start, choice) for choice in (True, False)}


def log_mels(inputs: Inputs) -> Variants:
    """Listing the recordings is not timed, though feedline's is."""
    recordings = lhotse.RecordingSet(list(map(lhotse.Recording.from_file, sorted(inputs.corpus().glob("*.flac")))))
    cuts = lhotse.CutSet.from_manifests(recordings)
    cores = len(os.sched_getaffinity(0))
    seconds = inputs.lengths().sum() / FRAMES_PER_SECOND
    extractor = lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=MELS))

    def job(batched: bool, out: Path) -> Job:
        common = {"extractor": extractor, "storage_path": out, "storage_type": lhotse.NumpyFilesWriter}
        if batched:
            made = cuts.compute_and_store_features_batch(**common, batch_duration=60, num_workers=cores - 1)
        else:
            # Its own executor spawns, and each process would import torch again.
            with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
                executor = pool if cores > 1 else None
                made = cuts.compute_and_store_features(**common, num_jobs=cores, executor=executor, progress_bar=False)
        return Job(seconds, lambda: sum(1 for _ in made), lambda: min(made, key=_recording_of).load_features())

    ways = {"compute_and_store_features": False, "compute_and_store_features_batch": True}
    return {name: functools.partial(inputs.jobs, functools.partial(job, batched)) for name, batched in ways.items()}


def _recording_of(cut: Any) -> str:
    return str(cut.recording_id)


def _sampler(cuts: Any) -> Any:
    return DynamicBucketingSampler(
        cuts.repeat(), max_duration=BATCH_SECONDS, num_buckets=BUCKETS, shuffle=True, buffer_size=2000
    )


def _stored(inputs: Inputs, name: str, features: Callable[[], Iterable[Any]]) -> Any:
    folder = inputs.cached(name, lambda path: _write(features(), path))
    return lhotse.CutSet.from_file(folder / "cuts.jsonl").to_eager()


def _write(utterances: Iterable[Any], folder: Path) -> None:
    cuts = []
    with lhotse.NumpyFilesWriter(folder) as writer:
        for row, values in enumerate(utterances):
            name = f"{row:07}"
            seconds = len(values) / FRAMES_PER_SECOND
            place = (writer.name, str(folder), writer.write(name, values))
            features = lhotse.Features(
                "kaldi-fbank", len(values), MELS, 1 / FRAMES_PER_SECOND, 16000, 0, seconds, *place, name, 0
            )
            text = lhotse.SupervisionSegment(name, name, 0, seconds, text="")
            cuts.append(lhotse.MonoCut(name, 0, seconds, 0, [text], features))
    lhotse.CutSet(cuts).to_file(folder / "cuts.jsonl")
