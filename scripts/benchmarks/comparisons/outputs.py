"""How much work an output holds, and whether it is what every contender must give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import feedline
from comparisons.inputs import (
    CROP,
    FRAMES,
    FRAMES_PER_SECOND,
    HORIZON,
    MELS,
    PATCH,
    PATCHES,
    PERCENTILES,
    RECIPE_PATCH,
    RECIPE_PATCHES,
    TRANSITIONS,
    WHISPER,
    WINDOW,
    WINDOWS,
    Inputs,
)


class Job(NamedTuple):
    amount: float
    stored: Callable[[], int] = int
    """Counts the examples."""
    first: Callable[[], Any] = tuple
    """Reads the first of them back."""


def amount_of_job(job: Job) -> float:
    return job.amount


def seconds_of_audio(batch: Any) -> float:
    if "seconds" in batch:
        return float(batch["seconds"])
    lengths = np.asarray(batch["feature_lengths"])
    return float(lengths.sum(where=lengths > 1)) / FRAMES_PER_SECOND  # A filler row has the length 1.


def utterances_in(batch: Any) -> float:
    return int((batch["index"] >= 0).sum())


def count_one(output: Any) -> float:
    return 1


def patches_in(batch: Any) -> float:
    return len(batch["image"])


def windows_in(batch: Any) -> float:
    return int(batch[0].shape[0])


def check_speech(inputs: Inputs, batch: Any) -> None:
    _check_utterances(inputs, batch, min_equal=1, max_equal=1)


def check_masked_speech(inputs: Inputs, batch: Any) -> None:
    _require(np.asarray(batch["features"]).dtype == np.float32, "features that are not float32")
    _check_utterances(inputs, batch, min_equal=0.15, max_equal=0.95)


def check_whisper(inputs: Inputs, batch: Any) -> None:
    import soundfile
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    path = inputs.corpus() / f"{batch['index'][0]:07}.flac"
    expected = processor(audio=soundfile.read(path)[0], text=path.with_suffix(".txt").read_text(), sampling_rate=16000)
    labels = batch["labels"][0]
    _require(np.abs(batch["input_features"][0] - expected["input_features"][0]).max() < 1e-3, "other features")
    _require(labels[labels >= 0].tolist() == expected["labels"][1:], "other labels")


def check_icefall(inputs: Inputs, batch: Any) -> None:
    features = np.asarray(batch["features"])
    rows = [row[:length] for row, length in zip(features, np.asarray(batch["feature_lengths"]), strict=True)]
    _require(features.dtype == np.float32 and features.shape[2] == MELS, "another type or shape")
    masked = np.mean([(np.ptp(row, axis=0) == 0).mean() for row in rows if len(row) > 1])
    _require(0.1 < masked < 0.5, f"{masked:.0%} of the mels masked")


def check_log_mels(inputs: Inputs, job: Job) -> None:
    """Lhotse's filters are Kaldi's, so only the loudness over time can agree."""
    ours = next(inputs.utterances())[0].astype(float)
    theirs = np.asarray(job.first())
    _require(job.stored() == len(inputs.lengths()), "too few utterances")
    _require(theirs.shape[1] == MELS and abs(len(theirs) - len(ours)) <= 1, f"features of the shape {theirs.shape}")
    loudness = [values[: len(ours) - 1].mean(axis=1) for values in (ours, theirs)]
    _require(np.corrcoef(*loudness)[0, 1] > 0.9, "other features")


def check_resampled(inputs: Inputs, job: Job) -> None:
    """Against SciPy. Libraries place the new grid up to a voxel apart, which moves the body's edge."""
    import nibabel
    from scipy import ndimage

    image = nibabel.as_closest_canonical(nibabel.load(inputs.scan_files()[0]))
    theirs = np.asarray(job.first())
    expected = ndimage.zoom(image.get_fdata(), image.header.get_zooms(), order=1)
    _require(job.stored() == len(inputs.scan_files()), "too few volumes")
    _require(theirs.dtype == np.uint8 and np.allclose(theirs.shape, expected.shape, atol=1), "another grid or type")
    common = tuple(map(slice, np.minimum(theirs.shape, expected.shape)))
    expected = np.interp(expected, np.percentile(expected, PERCENTILES), (0, 255))
    _require(np.abs(expected[common] - theirs[common]).mean() < 4, "other voxels")


def check_patches(inputs: Inputs, batch: Any) -> None:
    image = np.asarray(batch["image"])
    _require(image.squeeze().shape == (PATCHES, *[PATCH] * 3) and image.dtype == np.float32, "other patches")
    _require(60 < image.mean() < 130, "patches with other values")


def check_recipe(inputs: Inputs, batch: Any) -> None:
    image = np.asarray(batch["image"])
    label = np.asarray(batch["label"])
    _require(image.shape == (RECIPE_PATCHES, 1, *[RECIPE_PATCH] * 3) and image.dtype == np.float32, "other patches")
    _require(label.shape == image[:, 0].shape and label.dtype == np.int16, "other label maps")
    _require(image[:, 0][label == 3].mean() > image[:, 0][label == 1].mean(), "labels that do not lie on their image")


def check_frames(inputs: Inputs, batch: Any) -> None:
    frames = batch["frames"]
    _require(frames.shape == (TRANSITIONS, FRAMES, *[CROP] * 3) and frames.dtype == np.uint8, "other frames")
    _require(frames.mean() > 10, "empty frames")


def check_windows(inputs: Inputs, batch: Any) -> None:
    table = np.load(inputs.table())
    window = np.concatenate([batch[0][0], batch[1][0]])
    scaled = (table - table.mean(axis=0)) / table.std(axis=0)
    start = np.abs(scaled - window[0]).sum(axis=1).argmin()
    _require(len(batch[0]) == WINDOWS, "another number of windows")
    _require(np.allclose(window, scaled[start : start + WINDOW + HORIZON], atol=1e-3), "another window")


def _check_utterances(inputs: Inputs, batch: Any, min_equal: float, max_equal: float) -> None:
    dataset = feedline.Dataset.open(inputs.speech().config["dataset"])
    lengths = inputs.lengths()
    fractions = []
    for row, length in zip(np.asarray(batch["features"]), np.asarray(batch["feature_lengths"]).ravel(), strict=True):
        if length > 1:
            candidates = (dataset[int(number)]["features"] for number in np.flatnonzero(lengths == length))
            equal = (np.isclose(row[:length], features, atol=0.05).mean() for features in candidates)
            fractions.append(next((fraction for fraction in equal if fraction >= min_equal), 0))
    _require(min(fractions) >= min_equal and np.mean(fractions) <= max_equal, "other features than the stored ones")


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise feedline.DataError(f"this contender gave {fault}, so it does not do the same work. Fix it.")
