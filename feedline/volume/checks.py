"""Checks a pipeline's settings against the volumes that it is to serve."""

import numpy as np

from feedline.compiled.floats import HALF_MAX
from feedline.config.pipeline import AugmentStep
from feedline.errors import ConfigError
from feedline.volume.augment.elastic import folding_limits
from feedline.volume.augment.parameters import INTENSITY_STEPS
from feedline.volume.config import VolumePipelineSettings
from feedline.volume.cutter import PatchLayout
from feedline.volume.stored import Rows, StoredVolumes


def patch_layout(volumes: StoredVolumes, settings: VolumePipelineSettings) -> PatchLayout:
    """Whole volumes get one size that holds those of every split."""
    patch = settings.patch
    is_2d = bool(patch and len(patch.size) == 2)
    size: Rows = np.array([*patch.size, 1][:3]) if patch else volumes.shapes[:, :3].max(axis=0)
    turned = sorted({axis for step in settings.augment if step.name == "quarter_turn" for axis in step.settings.axes})
    if len(set(size[turned])) > 1:
        if patch:
            raise ConfigError(
                f"`quarter_turn` would change the shape of a patch of {list(patch.size)}. "
                f"Give axes {turned} one size in `pipeline.patch.size`, or turn in another plane."
            )
        size[turned] = size[turned].max()
    last = patch.slice_axis if patch else 2
    return PatchLayout(size, [*(axis for axis in range(3) if axis != last), last], is_2d, settings.channels == "first")


def check_values(volumes: StoredVolumes, settings: VolumePipelineSettings, steps: list[AugmentStep]) -> None:
    """That `dtype` can hold what the batches are to have."""
    folder = volumes.store.folder
    rescaling = settings.changed("normalize") + [step.name for step in steps if step.name in INTENSITY_STEPS]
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
    fill = settings.patch.fill if settings.patch else None
    if isinstance(fill, float) and settings.normalize == "none":
        limits = np.iinfo(settings.dtype) if "int" in settings.dtype else np.finfo(settings.dtype)
        if not float(limits.min) <= fill <= float(limits.max) or ("int" in settings.dtype and fill % 1):
            raise ConfigError(f"`pipeline.patch.fill` is {fill:g}, which {settings.dtype} cannot hold. Change either.")


def check_elastic(volumes: StoredVolumes, rows: Rows, layout: PatchLayout, steps: list[AugmentStep]) -> None:
    warps = [step.settings for step in steps if step.name == "elastic"]
    if len(warps) > 1:
        raise ConfigError(
            "`pipeline.augment` has `elastic` twice. Keep one, and give it more `points` for finer warps."
        )
    if warps and warps[0].max_mm:
        # An axis too short for `max_mm`, such as that of a few thick slices, only moves less.
        spacings = volumes.spacings[rows][:, layout.volume_axes]
        most = (folding_limits(layout.size, warps[0].points) * spacings).max()
        if warps[0].max_mm > most:
            raise ConfigError(
                f"`elastic`: with {warps[0].points} points, moves of more than {most:.3g} mm could fold a patch over "
                "itself. Lower `max_mm` or `points`."
            )
