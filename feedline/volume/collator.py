"""Makes batches of patches, or of whole volumes."""

import copy
from typing import Any

import numpy as np

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled import Doubles
from feedline.compiled.floats import for_kernel
from feedline.errors import warn
from feedline.plan.order import AUGMENT, uniforms
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.store.index import ByteRanges
from feedline.volume.augment.elastic import undisplaced
from feedline.volume.augment.parameters import FILTER_STEPS, INTENSITY_STEPS, WARP_STEPS, Patches, count_draws
from feedline.volume.augment.presets import plain_steps
from feedline.volume.checks import check_elastic, check_values, patch_layout
from feedline.volume.config import VolumePipelineSettings
from feedline.volume.cutter import Cutter
from feedline.volume.device_stage import image_stage, intensity_arrays
from feedline.volume.intensity import DtypeConversion, IntensityTerms
from feedline.volume.sampling import GridSampler, RandomSampler
from feedline.volume.stored import Rows, StoredVolumes

_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)
_FLOATS_AS_STORED = DtypeConversion(np.empty(0, np.float32), from_half=False, to_half=False, same_dtype=True)


class VolumeCollator(Collator):
    # Not `only_copies`: the rows of a patch lie far apart, and a second core hides the wait for them.

    def __init__(self, split: Split[VolumePipelineSettings]) -> None:
        settings = split.settings
        patch = settings.patch
        volumes = StoredVolumes(split.store)
        self.volumes = volumes
        self.store = split.store
        self.layout = patch_layout(volumes, settings)
        steps = plain_steps(settings.augment, self.layout.shape(0)[1:])
        check_values(volumes, settings, steps)
        self._steps = steps if split.is_train else []
        check_elastic(volumes, split.rows, self.layout, self._steps)
        self._names = {step.name for step in self._steps}
        self._fill = patch.fill if patch else None

        self.sampler: RandomSampler | GridSampler
        if patch and split.is_train and patch.sampling == "random":
            self.sampler = RandomSampler(volumes, split.rows, self.layout.size_in_volume, patch, settings.seed)
        else:
            self.sampler = GridSampler(volumes, split.rows, self.layout.size_in_volume, patch.overlap if patch else 0)
        self.plan = split.plan(np.arange(self.sampler.count), dataset_rows=self.dataset_rows)

        channels = volumes.channels(split.rows)
        dtype = np.dtype(settings.dtype)
        self._rescaled = settings.normalize != "none" or not self._names.isdisjoint(INTENSITY_STEPS)
        self.normalization = IntensityTerms.unchanged(1, channels)
        """Before augmentation."""
        self._deviation = np.ones(channels)
        if settings.normalize != "none":
            statistics = volumes.statistics(channels, of_foreground=settings.normalize == "ct")
            self.normalization.terms[0, :2] = 1 / statistics["std"], -statistics["mean"] / statistics["std"]
            if settings.normalize == "ct":
                self.normalization.window[:] = statistics["low"], statistics["high"]
        elif self._rescaled:
            self._deviation = volumes.statistics(channels)["std"]
        like = for_kernel(np.empty(0, volumes.dtype))
        self._conversion = DtypeConversion(
            like, volumes.dtype == np.float16, dtype == np.float16, dtype == volumes.dtype
        )
        self.specs = [self._make_specs(split.rows, split.name, channels, dtype)]

        host_only = {
            "patch.foreground": isinstance(self.sampler, RandomSampler) and self.sampler.settings.foreground,
            "patch.fill": self._fill is not None,
            "patch.size with two numbers": self.layout.is_2d,
            "channels: first": self.layout.channels_first,
            "normalize: ct": settings.normalize == "ct",
            "source.target": "target" in self.specs[0],
            "volume.compress": volumes.compressed,
        }
        self._clipped_or_filled = host_only["patch.fill"] or host_only["normalize: ct"]
        self.not_in_graph = [step.name for step in settings.augment if split.is_train]
        self.not_in_graph += filter(host_only.get, host_only)

    def _make_specs(self, rows: Rows, split: str, channels: int, dtype: np.dtype[Any]) -> dict[str, ArraySpec]:
        volumes = self.volumes
        count = self.plan.buckets[0].rows
        specs = {
            "image": ArraySpec(self.layout.shape(count, channels), dtype),
            "origin": ArraySpec((count, 3), _INT32),
            "transform": ArraySpec((count, 4, 4), _FLOAT32),
            "volume_shape": ArraySpec((count, 3), _INT32),
        }
        if self._all_have("label", volumes.labelled, rows, split):
            specs["label"] = ArraySpec(self.layout.shape(count), volumes.label_dtype)
        if volumes.targets and self._all_have("target", volumes.targets.places.size > 0, rows, split):
            specs["target"] = ArraySpec(self.layout.shape(count, volumes.channels(rows, "target")), _FLOAT32)
        if volumes.landmark_counts[rows].any():
            most = int(volumes.landmark_counts.max())
            specs["landmarks"] = ArraySpec((count, most, 3), _FLOAT32)
            specs["landmark_mask"] = ArraySpec((count, most), np.dtype(bool))
        for step in self._steps:
            if step.name == "elastic":
                specs["displacement"] = ArraySpec((count, *[step.settings.points] * 3, 3), _FLOAT32)
        return specs

    def _all_have(self, key: str, present: np.ndarray[Any, Any], rows: Rows, split: str) -> bool:
        if present[rows].any() and not present[rows].all():
            warn(
                f"{self.store.folder}: batches of {split} have no `{key}`, because some of its volumes, such as "
                f"{self.volumes.id_of(rows[~present[rows]][0])!r}, have none. Give the others a split of their own."
            )
        return bool(present[rows].all())

    def describe(self) -> dict[str, Any]:
        steps = (
            {"augment": [step.model_dump(mode="json", exclude_none=True) for step in self._steps]}
            if self._steps
            else {}
        )
        return self.plan.totals("patches") | {"image": list(self.specs[0]["image"].shape)} | steps

    def dataset_rows(self, items: Rows) -> Rows:
        return self.sampler.rows_of(items)

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        """The planes that each patch lies in. Where they are compressed, as if all planes took the same room."""
        rows, corners = self.sampler.locate(indices.items, indices.epoch)
        arrays = [self.volumes.stored_name(key) for key in ("image", "label", "target") if key in self.specs[0]]
        shard, offset, size = self.store.index.byte_ranges_of(arrays, rows)
        first = np.tile(corners[rows >= 0, 0], len(arrays))
        planes = np.tile(self.volumes.shapes[rows[rows >= 0], 0], len(arrays))
        count = np.minimum(self.layout.size_in_volume[0], planes - first)
        return ByteRanges(shard, offset + size * first // planes, size * count // planes)

    def for_device(self, *, spectrograms: bool) -> Collator:
        image = self.specs[0]["image"]
        stored = self.volumes.dtype
        # These make new values of each voxel, and the host has the kernels for them.
        on_host = self._clipped_or_filled or not self._names.isdisjoint((*WARP_STEPS, *FILTER_STEPS, "gaussian_noise"))
        as_stored = self._conversion.same_dtype and not self._rescaled
        if on_host or as_stored or stored.itemsize > image.dtype.itemsize:
            return self
        compact = copy.copy(self)
        compact.specs = [self.specs[0] | {"image": image._replace(dtype=stored)}]
        compact._conversion = self._conversion._replace(to_half=self._conversion.from_half, same_dtype=True)
        compact.device_stage = image_stage(image.dtype, rescaled=self._rescaled)
        return compact

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        specs = self.specs[0]
        volumes = self.volumes
        rows, corners = self.sampler.locate(indices.items, indices.epoch)
        patches = self.augmented(indices, rows, corners)
        cutter = Cutter(volumes, self.layout, rows, patches)
        batch: Batch = {
            "image": allocate(specs["image"]),
            "origin": corners.astype(_INT32),
            "transform": cutter.matrices.astype(_FLOAT32),
            "volume_shape": (volumes.shapes[rows, :3] * (rows >= 0)[:, None]).astype(_INT32),
            "index": rows,
        }
        if patches.displacement is not None:
            batch["displacement"] = patches.displacement.astype(_FLOAT32)
        if "landmarks" in specs:
            batch |= self._landmarks(rows, cutter.matrices, patches.displacement)
        if self.device_stage and self._rescaled:
            arrays = intensity_arrays(cutter.matrices, batch["volume_shape"], self.layout.size, patches.intensity)
            batch |= {key: self.layout.arranged(array) for key, array in arrays.items()}

        enter("read" if self._names.isdisjoint(WARP_STEPS) else "warp")
        if "label" in specs:
            batch["label"] = allocate(specs["label"])
            cutter.cut_labels(batch["label"])
        if volumes.targets and "target" in specs:
            batch["target"] = allocate(specs["target"])
            unchanged = IntensityTerms.unchanged(
                len(rows), batch["target"].shape[1 if self.layout.channels_first else -1]
            )
            cutter.cut_values(volumes.targets, unchanged, _FLOATS_AS_STORED, batch["target"])
        if patches.filters:
            images = cutter.cut_for_filters(self._conversion, batch["image"])
            enter("augment")
            cutter.filter(images, batch["image"])
        else:
            intensity = patches.intensity
            if self.device_stage:
                intensity = IntensityTerms.unchanged(*intensity.fills.shape)
            cutter.cut_values(volumes.images, intensity, self._conversion, batch["image"])
        return batch

    def augmented(self, indices: BatchIndices, rows: Rows, corners: Rows) -> Patches:
        """All that is random about these patches, apart from where they lie."""
        layout = self.layout
        terms, _, window, _ = self.normalization
        channels = window.shape[1]
        intensity = IntensityTerms(
            terms.repeat(len(rows), axis=0), np.zeros_like(rows), window, np.zeros((len(rows), channels))
        )
        patches = Patches(
            layout.size,
            layout.is_2d,
            corners + (layout.size_in_volume - 1) / 2,
            np.eye(3)[None, :, layout.volume_axes].repeat(len(rows), axis=0),
            self.volumes.spacings[rows],
            intensity,
            self._deviation,
        )
        for number, step in enumerate(self._steps):
            key = (self.plan.order.seed, indices.epoch, AUGMENT, number)
            getattr(patches, step.name)(
                step.settings, uniforms(key, indices.items, count_draws(step.settings, channels))
            )
        if self._fill is not None:
            stored = self.volumes.minima(rows, channels) if self._fill == "minimum" else self._fill
            intensity.fills[:] = np.clip(stored, *window) * intensity.terms[:, 0] + intensity.terms[:, 1]
        return patches

    def _landmarks(self, rows: Rows, matrices: Doubles, displacement: Doubles | None) -> Batch:
        points, present = self.volumes.landmarks(rows, self.specs[0]["landmarks"].shape[1])
        points = (points - matrices[:, None, :3, 3]) @ np.linalg.inv(matrices[:, :3, :3]).swapaxes(1, 2)
        if displacement is not None:
            points = undisplaced(points, displacement, self.layout.size)
        return {"landmarks": np.where(present[:, :, None], points, 0).astype(_FLOAT32), "landmark_mask": present}
