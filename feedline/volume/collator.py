"""Makes batches of patches, or of whole volumes."""

import copy
from typing import Any

import numpy as np

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled import Doubles
from feedline.compiled.floats import HALF_MAX, for_kernel
from feedline.errors import ConfigError, warn
from feedline.plan.order import AUGMENT, uniforms
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.store.index import ByteRanges
from feedline.volume import augment
from feedline.volume.config import VolumePipelineSettings
from feedline.volume.device_stage import image_stage, intensity_arrays
from feedline.volume.patches import DtypeConversion, IntensityTerms, cut_images, cut_labels
from feedline.volume.sampling import GridSampler, RandomSampler
from feedline.volume.stored import Rows, StoredVolumes

_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)


class VolumeCollator(Collator):
    # Not `only_copies`: the rows of a patch lie far apart, and a second core hides the wait for them.

    def __init__(self, split: Split[VolumePipelineSettings]) -> None:
        settings = split.settings
        volumes = StoredVolumes(split.store)
        _check_settings(volumes, settings)
        self.volumes = volumes
        self.store = split.store
        self._size = _patch_size(volumes, settings)
        self._steps = [(step.name, step.settings) for step in settings.augment if split.is_train]
        self.not_in_graph = [name for name, _ in self._steps]
        self.sampler: RandomSampler | GridSampler
        if (patch := settings.patch) and split.is_train and patch.sampling == "random":
            self.sampler = RandomSampler(volumes, split.rows, patch, settings.seed)
            self.not_in_graph += ["patch.foreground"] if patch.foreground else []
        else:
            self.sampler = GridSampler(volumes, split.rows, self._size, patch.overlap if patch else 0)
        self.plan = split.plan(np.arange(self.sampler.count), dataset_rows=self.dataset_rows)

        channels = volumes.channels(split.rows)
        dtype = np.dtype(settings.dtype)
        normalize = settings.normalize == "corpus"
        self._rescaled = normalize or any(name in augment.INTENSITY_STEPS for name, _ in self._steps)
        self.terms = np.array([np.ones(channels), np.zeros(channels), np.zeros(channels)])
        """Each channel's gain, bias and sigma before augmentation."""
        self._deviation = np.ones(channels)
        if normalize:
            mean, std = volumes.statistics(channels)
            self.terms[0] = 1 / std
            self.terms[1] = -mean / std
        elif self._rescaled:
            self._deviation = volumes.statistics(channels)[1]
        like = for_kernel(np.empty(0, volumes.dtype))
        as_stored = dtype == volumes.dtype and not self._rescaled
        self._conversion = DtypeConversion(like, volumes.dtype == np.float16, dtype == np.float16, as_stored)
        self.specs = [self._make_specs(split.rows, split.name, channels, dtype)]

    def _make_specs(self, rows: Rows, split: str, channels: int, dtype: np.dtype[Any]) -> dict[str, ArraySpec]:
        volumes = self.volumes
        count = self.plan.buckets[0].rows
        size = self._size.tolist()
        specs = {
            "image": ArraySpec((count, *size, channels), dtype),
            "origin": ArraySpec((count, 3), _INT32),
            "transform": ArraySpec((count, 4, 4), _FLOAT32),
            "volume_shape": ArraySpec((count, 3), _INT32),
        }
        labelled = volumes.labelled[rows]
        if labelled.all():
            specs["label"] = ArraySpec((count, *size), volumes.label_dtype)
        elif labelled.any():
            warn(
                f"{self.store.folder}: batches of {split} have no `label`, because some of its volumes, such as "
                f"{volumes.id_of(rows[~labelled][0])!r}, have none. Give the labelled ones a split of their own."
            )
        if volumes.landmark_counts[rows].any():
            most = int(volumes.landmark_counts.max())
            specs["landmarks"] = ArraySpec((count, most, 3), _FLOAT32)
            specs["landmark_mask"] = ArraySpec((count, most), np.dtype(bool))
        return specs

    def describe(self) -> dict[str, Any]:
        return self.plan.totals("patches") | {"image": list(self.specs[0]["image"].shape)}

    def dataset_rows(self, items: Rows) -> Rows:
        return self.sampler.rows_of(items)

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        """The planes that each patch lies in."""
        rows, corners = self.sampler.locate(indices.items, indices.epoch)
        arrays = [key for key in ("image", "label") if key in self.specs[0]]
        shard, offset, size = self.store.index.byte_ranges_of(arrays, rows)
        first = np.tile(corners[rows >= 0, 0], len(arrays))
        planes = np.tile(self.volumes.shapes[rows[rows >= 0], 0], len(arrays))
        plane_bytes = size // planes
        return ByteRanges(shard, offset + plane_bytes * first, plane_bytes * np.minimum(self._size[0], planes - first))

    def for_device(self, *, spectrograms: bool) -> Collator:
        image = self.specs[0]["image"]
        stored = self.volumes.dtype
        # Interpolation and noise make new values of each voxel, and the host has the kernels for them.
        resampled = any(name in ("affine", "gaussian_noise") for name, _ in self._steps)
        if resampled or self._conversion.as_stored or stored.itemsize > image.dtype.itemsize:
            return self
        compact = copy.copy(self)
        compact.specs = [self.specs[0] | {"image": image._replace(dtype=stored)}]
        compact._conversion = self._conversion._replace(to_half=self._conversion.from_half, as_stored=True)
        compact.device_stage = image_stage(image.dtype, rescaled=self._rescaled)
        return compact

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        specs = self.specs[0]
        volumes = self.volumes
        files = self.store.files
        rows, corners = self.sampler.locate(indices.items, indices.epoch)
        matrices, intensity = self._augmented(indices, rows, corners)
        batch: Batch = {
            "image": allocate(specs["image"]),
            "origin": corners.astype(_INT32),
            "transform": matrices.astype(_FLOAT32),
            "volume_shape": (volumes.shapes[rows, :3] * (rows >= 0)[:, None]).astype(_INT32),
            "index": rows,
        }
        if "landmarks" in specs:
            points, present = volumes.landmarks(rows, specs["landmarks"].shape[1])
            points = (points - matrices[:, None, :3, 3]) @ np.linalg.inv(matrices[:, :3, :3]).swapaxes(1, 2)
            batch["landmarks"] = np.where(present[:, :, None], points, 0).astype(_FLOAT32)
            batch["landmark_mask"] = present
        if self.device_stage and self._rescaled:
            batch |= intensity_arrays(matrices, batch["volume_shape"], self._size, intensity)

        enter("warp" if any(name == "affine" for name, _ in self._steps) else "read")
        image = for_kernel(batch["image"])
        self.store.check_read(cut_images(files, volumes.images, rows, matrices, intensity, self._conversion, image))
        if "label" in specs:
            batch["label"] = allocate(specs["label"])
            self.store.check_read(cut_labels(files, volumes.labels, rows, matrices, batch["label"]))
        return batch

    def _augmented(self, indices: BatchIndices, rows: Rows, corners: Rows) -> tuple[Doubles, IntensityTerms]:
        patches = augment.Patches(
            corners + (self._size - 1) / 2,
            np.repeat(np.eye(3)[None], len(rows), axis=0),
            self.volumes.spacings[rows],
            IntensityTerms(np.repeat(self.terms[None], len(rows), axis=0), np.zeros_like(rows)),
            self._deviation,
        )
        for number, (name, step) in enumerate(self._steps):
            draws = uniforms((self.plan.order.seed, indices.epoch, AUGMENT, number), indices.items, augment.DRAWS)
            getattr(patches, name)(step, draws)
        return patches.matrices(self._size), patches.intensity


def _patch_size(volumes: StoredVolumes, settings: VolumePipelineSettings) -> Rows:
    """For whole volumes, one size that holds those of every split."""
    size: Rows = np.array(settings.patch.size) if settings.patch else volumes.shapes[:, :3].max(axis=0)
    turned = sorted({axis for step in settings.augment if step.name == "quarter_turn" for axis in step.settings.axes})
    if len(set(size[turned])) > 1:
        if settings.patch:
            raise ConfigError(
                f"`quarter_turn` would change the shape of a patch of {size.tolist()}. "
                f"Give axes {turned} one size in `pipeline.patch.size`, or turn in another plane."
            )
        size[turned] = size[turned].max()
    return size


def _check_settings(volumes: StoredVolumes, settings: VolumePipelineSettings) -> None:
    folder = volumes.store.folder
    rescaling = settings.changed("normalize")
    rescaling += [step.name for step in settings.augment if step.name in augment.INTENSITY_STEPS]
    if "int" in settings.dtype and settings.dtype != volumes.dtype:
        raise ConfigError(
            f"{folder} stores {volumes.dtype}, so `pipeline.dtype` cannot be {settings.dtype}. "
            "Use float32, float16 or the stored type."
        )
    if "int" in settings.dtype and rescaling:
        raise ConfigError(
            f"`{rescaling[0]}` gives fractions, which {settings.dtype} cannot hold. Use `dtype: float32`."
        )
    peaks = volumes.store.index.numbers("peak")
    if settings.dtype == "float16" and settings.normalize == "none" and peaks.max() > HALF_MAX:
        raise ConfigError(
            f"{folder}: {volumes.id_of(peaks.argmax())!r} holds values up to {peaks.max():,}, too large for float16. "
            "Use `pipeline.dtype: float32`, or `normalize: corpus`."
        )
