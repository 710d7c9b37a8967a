"""The data that all contenders share. Each part is made when one first asks for it."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import feedline

MELS = 80
FRAMES_PER_SECOND = 100
BATCH_SECONDS = 400
BUCKETS = 16
WHISPER = "openai/whisper-tiny"
WHISPER_ROWS = 16
VOLUME_SHAPE = (182, 218, 182)
PATCH = 96
PATCHES = 4
RECIPE_PATCH = 128
RECIPE_PATCHES = 2
HEAD_CLASSES = 4
RESAMPLED_MM = 0.98
CROP = 45
FRAMES = 5
TRANSITIONS = 48
PERCENTILES = (10, 99)
WINDOW = 96
HORIZON = 24
WINDOWS = 128

_NOISES = 100
_SCAN_SHAPE = (256, 256, 150)
_SCAN_AFFINE = np.diag([-0.9375, -0.9375, 1.2, 1])
_TABLE_SHAPE = (17_420, 7)


@dataclass(frozen=True)
class Inputs:
    folder: Path
    librispeech: Path
    hours: float
    volume_count: int

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file or folder, which `make` writes the first time."""
        path = self.folder / name
        finished = self.folder / f"{name}.finished"
        if not finished.exists():
            shutil.rmtree(path, ignore_errors=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            make(path)
            finished.touch()
        return path

    def jobs(self, run: Callable[[Path], Any]) -> Iterator[Any]:
        """Runs a job again and again, each time into a new folder."""
        while True:
            (self.folder / "jobs").mkdir(parents=True, exist_ok=True)
            yield run(Path(tempfile.mkdtemp(dir=self.folder / "jobs")))

    def clear_jobs(self) -> None:
        """Between timings, so that no contender pays for deleting another's files, or for writing them to the disk."""
        shutil.rmtree(self.folder / "jobs", ignore_errors=True)

    def corpus(self) -> Path:
        def make(path: Path) -> None:
            from corpus import repeat_corpus

            repeat_corpus(self.librispeech, path, self.hours)

        return self.cached("corpus", make)

    def speech(self, store: str = "logmel", **pipeline: Any) -> "feedline.DatasetBuilder":
        settings = {"batch": {"seconds": BATCH_SECONDS, "buckets": BUCKETS}, "dtype": "float16"} | pipeline
        return self._builder(store, {"source": self.corpus(), "speech": {"store": store}}, pipeline=settings)

    def whisper(self, store: str) -> "feedline.DatasetBuilder":
        """`store` may also be `whisper`, for its own features."""
        speech = {"whisper": True} if store == "whisper" else {"store": store}
        settings = {"batch": {"size": WHISPER_ROWS}, "processor": WHISPER}
        return self._builder(store, {"source": self.corpus(), "speech": speech}, pipeline=settings)

    def noises(self) -> "feedline.DatasetBuilder":
        """Pieces of 10 s, which is how icefall cuts MUSAN."""
        random = np.random.default_rng(0)
        clips = ({"audio": random.normal(0, 0.1, 160_000), "sample_rate": 16000} for _ in range(_NOISES))
        return self._builder("noises", {"kind": "speech", "source": {"examples": list(clips)}})

    def utterances(self) -> Iterator[tuple[NDArray[np.float16], NDArray[np.int32]]]:
        """Features and tokens, for a peer to store in its own way. They are in the order of the corpus's files."""
        builder = self.speech()
        vocabulary = builder.vocabulary()
        for example in builder.prepare():
            yield example["features"].astype(np.float16), vocabulary.encode(example["text"])

    def lengths(self) -> NDArray[np.int64]:
        return np.array(self._cached_json("lengths", lambda: [len(features) for features, _ in self.utterances()]))

    def buckets(self) -> list[tuple[int, int]]:
        """The rows and frames of feedline's batches, shortest first."""
        shapes = self._cached_json(
            "shapes", lambda: [b["features"].shape[:2] for b in self.speech().pipeline(world_size=1)]
        )
        return sorted({(rows, frames) for rows, frames in shapes}, key=lambda shape: shape[1])

    def bucket_ids(self) -> NDArray[np.int64]:
        """The bucket of each utterance."""
        return np.searchsorted([frames for _, frames in self.buckets()], self.lengths())

    def volume_files(self) -> list[Path]:
        """Noise, since no contender's speed depends on the values."""

        def make(folder: Path) -> None:
            import nibabel

            folder.mkdir()
            for number in range(self.volume_count):
                voxels = np.random.default_rng(number).integers(0, 256, VOLUME_SHAPE, np.uint8)
                nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / f"{number:03}.nii")
                (folder / f"{number:03}.txt").write_text("90,100,80")

        return sorted(self.cached("volumes", make).glob("*.nii"))

    def volumes(self, dtype: str, **sections: Any) -> "feedline.DatasetBuilder":
        source = {"path": self.volume_files()[0].parent, "landmark_space": "voxel"}
        return self._builder(dtype, {"source": source, "volume": {"dtype": dtype}}, **sections)

    def scan_files(self) -> list[Path]:
        """Like a head's MRI in what costs time: int16, gzipped, LPS, a smooth body and a scanner's noise."""

        def make(folder: Path) -> None:
            import nibabel

            folder.mkdir()
            x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in _SCAN_SHAPE), indexing="ij", sparse=True)
            body = (x**2 + y**2 + z**2 < 0.8) * (600 + 300 * np.sin(9 * x + 1) * np.sin(7 * y + 2) * np.sin(11 * z))
            for number in range(self.volume_count):
                voxels = np.abs(np.random.default_rng(number).normal(body, 12)).astype(np.int16)
                nibabel.save(nibabel.Nifti1Image(voxels, _SCAN_AFFINE), folder / f"{number:03}.nii.gz")

        return sorted(self.cached("scans", make).iterdir())

    def head_files(self) -> Path:
        """Like labelled MRI of brains: whole numbers with a scanner's noise, zeros around them, and three classes."""

        def make(folder: Path) -> None:
            import nibabel

            x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in VOLUME_SHAPE), indexing="ij", sparse=True)
            inside = x**2 + y**2 + z**2 < 0.8
            for number in range(self.volume_count):
                folds = np.sin(9 * x + number) * np.sin(7 * y + 2) * np.sin(11 * z)
                image = np.abs(np.random.default_rng(number).normal(600 + 300 * folds, 12)) * inside
                label = np.digitize(folds, (0.1, 0.4, 0.8)) * inside
                for name, voxels in {"images": image.astype(np.int16), "labels": label.astype(np.uint8)}.items():
                    (folder / name).mkdir(parents=True, exist_ok=True)
                    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / name / f"{number:03}.nii.gz")

        return self.cached("heads", make)

    def heads(self, *, compress: bool = False, resampled: bool = False) -> "feedline.DatasetBuilder":
        """With nnU-Net's recipe. Resampling makes nearly every value distinct, which is the worst for compression."""
        volume = {"intensity": "zscore", "compress": compress, "spacing": RESAMPLED_MM if resampled else None}
        patch = {"size": RECIPE_PATCH, "foreground": 0.33, "classes": "even", "per_volume": 100}
        pipeline = {"batch": {"size": RECIPE_PATCHES}, "channels": "first", "patch": patch, "augment": ["nnunet"]}
        preprocess = {"source": self.head_files(), "volume": volume}
        return self._builder(f"heads-{compress}-{resampled}", preprocess, pipeline=pipeline)

    def table(self) -> Path:
        """A random walk of the size of ETTh1."""
        values = np.random.default_rng(0).normal(size=_TABLE_SHAPE).cumsum(axis=0).astype(np.float32)
        return self.cached("table.npy", lambda path: np.save(path, values))

    def series(self) -> "feedline.DatasetBuilder":
        settings = {"window": {"length": WINDOW, "horizon": HORIZON}, "batch": {"size": WINDOWS}, "normalize": "corpus"}
        return self._builder("series", {"source": self.table(), "series": {}}, pipeline=settings)

    def _builder(self, name: str, preprocess: dict[str, Any], **sections: Any) -> "feedline.DatasetBuilder":
        shards = self.cached(
            f"shards-{name}",
            lambda path: feedline.DatasetBuilder({"dataset": path, "preprocess": preprocess}).prepare(),
        )
        return feedline.DatasetBuilder({"dataset": shards, **sections})

    def _cached_json(self, name: str, find: Callable[[], Any]) -> Any:
        return json.loads(self.cached(f"{name}.json", lambda path: path.write_text(json.dumps(find()))).read_text())
