"""Sliding-window inference: predicts overlapping patches, and blends them into whole volumes."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Batch
from feedline.dataset import Dataset
from feedline.errors import ConfigError
from feedline.pipeline import Pipeline, collator_of
from feedline.plan.plan import Rank
from feedline.plan.split import Split
from feedline.runtime.loader import Loader
from feedline.volume.checks import patch_layout
from feedline.volume.config import VolumePipelineSettings
from feedline.volume.cutter import PatchLayout
from feedline.volume.sampling import GridSampler
from feedline.volume.stored import Rows, StoredVolumes

Scores = NDArray[np.float32]

_OVERLAP = 0.5
_MOST_OVERLAP = 0.9
# Of a window's size, as in nnU-Net and MONAI.
_SIGMA = 1 / 8


def stitch(
    pipeline: Pipeline, predict: Callable[[Batch], Any], *, overlap: float | None = None
) -> Iterator[tuple[dict[str, Any], Scores]]:
    """Predict each whole volume of a pipeline's split, from overlapping windows of its patch size.

    The windows are normalised and laid out as the pipeline's batches are, and never augmented. Their predictions are
    blended with Gaussian weights, since a model sees least at a window's edge. The pipeline's position stays as it is.
    With several ranks, each gets whole volumes of its own.

    Args:
        pipeline: A pipeline of volumes.
        predict: Takes a batch of NumPy arrays, and returns an array or tensor like `batch["image"]`, with any number
            of channels.
        overlap: The least overlap of neighbouring windows, from 0 to 0.9. By default `patch.overlap` if that is above
            0, and otherwise 0.5.

    Yields:
        Each example, as `dataset[row]` gives it, and its float32 scores [X, Y, Z, channels]. The channels are last
        whatever `pipeline.channels` is.

    Raises:
        ConfigError: The pipeline does not serve volumes, or `predict` returns the wrong shape.

    Example:
        >>> for example, scores in feedline.volume.stitch(pipeline, lambda batch: batch["image"]):
        ...     label = scores.argmax(-1)
    """
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"stitch: give the result of builder.pipeline(), not a {type(pipeline).__name__}")
    if overlap is not None and not (isinstance(overlap, numbers.Real) and 0 <= overlap <= _MOST_OVERLAP):
        raise ConfigError(f"stitch: overlap is {overlap!r}; give a fraction from 0 to {_MOST_OVERLAP}")
    split = pipeline._served_split()
    volumes = StoredVolumes(split.store)
    settings: VolumePipelineSettings = split.settings
    layout = patch_layout(volumes, settings)
    rows_a_batch = -(-(settings.batch.size or 1) // split.rank.world_size)
    changes: dict[str, Any] = {"batch": settings.batch.model_copy(update={"size": rows_a_batch})}
    if patch := settings.patch:
        overlap = (patch.overlap or _OVERLAP) if overlap is None else overlap
        changes["patch"] = patch.model_copy(update={"overlap": overlap})
    own = split.rows[split.rank.number :: split.rank.world_size]
    windows = _InferenceSplit(split.store, settings.model_copy(update=changes), split.name, Rank(), [1], chosen=own)
    return _stitched(windows, GridSampler(volumes, own, layout.size_in_volume, overlap or 0), layout, predict)


@dataclass(frozen=True)
class _InferenceSplit(Split[VolumePipelineSettings]):
    """Some volumes of any split, served as for evaluation: in order, and on a grid."""

    chosen: Rows = field(kw_only=True)

    @property
    def is_train(self) -> bool:
        return False

    @cached_property
    def rows(self) -> Rows:
        return self.chosen

    def _with_selection(self, plan: Any) -> Any:
        return plan


def _stitched(
    split: _InferenceSplit, grid: GridSampler, layout: PatchLayout, predict: Callable[[Batch], Any]
) -> Iterator[tuple[dict[str, Any], Scores]]:
    if not len(split.rows):
        return
    dataset = Dataset(split.store)
    with contextlib.closing(Loader(collator_of(split), split.settings, "inference")) as loader:
        predictions = _predictions(loader, layout, predict)
        for row, corners, shape in grid.by_volume():
            # Made and handed on without a name, so that this frame never holds two volumes' scores.
            yield dataset[row], _blended(predictions, corners, shape, layout.size_in_volume)


def _predictions(loader: Loader, layout: PatchLayout, predict: Callable[[Batch], Any]) -> Iterator[Scores]:
    """Of each window in turn, as [X, Y, Z, channels] along the volume's axes. Filler rows come only at the very end."""
    channels: int | None = None
    for batch in loader.loop():
        rows = len(batch["index"])
        scores = _as_array(predict(batch))
        found = scores.shape[1 if layout.channels_first else -1] if scores.ndim > 1 else 0
        if scores.shape != layout.shape(rows, channels or found) or not found:
            wanted = [str(size) if size else "CHANNELS" for size in layout.shape(rows, channels or 0)]
            raise ConfigError(
                f"stitch: predict returned the shape {list(scores.shape)}, and must return [{', '.join(wanted)}], like "
                f"the batch's image. Check that the model keeps its input's size, and `pipeline.channels`."
            )
        channels = found
        scores = np.moveaxis(scores, 1, -1) if layout.channels_first else scores
        yield from np.moveaxis(scores.reshape(rows, *layout.size, channels), (1, 2, 3), np.add(layout.volume_axes, 1))


def _as_array(result: Any) -> Scores:
    if isinstance(result, list | tuple | dict) or result is None:
        raise ConfigError(f"stitch: predict returned a {type(result).__name__}; return one array or tensor of scores")
    if hasattr(result, "detach"):  # A torch tensor, which may have a gradient, be on a GPU, or be bfloat16.
        result = result.detach().float().cpu()
    return np.asarray(result, np.float32)


def _blended(predictions: Iterator[Scores], corners: Rows, shape: Rows, size: Rows) -> Scores:
    weights = [_axis_weights(np.unique(corners[:, axis]), shape[axis], size[axis]) for axis in range(3)]
    scores: Scores | None = None
    for corner in corners.tolist():
        window = next(predictions)
        scores = np.zeros((*shape, window.shape[3]), np.float32) if scores is None else scores
        along_x, along_y, along_z = (weights[axis][corner[axis]] for axis in range(3))
        in_plane = np.repeat((along_y[:, None] * along_z)[..., None], window.shape[3], axis=2)
        target = scores[corner[0] :, corner[1] : corner[1] + size[1], corner[2] : corner[2] + size[2]]
        for x, weight in enumerate(along_x):  # A plane at a time stays in the cache.
            target[x] += window[x, : len(along_y), : len(along_z)] * (weight * in_plane)
    assert scores is not None
    return scores


def _axis_weights(starts: Rows, length: int, size: int) -> dict[int, Scores]:
    """For each window's start. The windows lie on a grid, so weights that add up to 1 along each axis do so in all."""
    bell = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (_SIGMA * size)) ** 2)[:length]
    totals = np.zeros(length)
    for start in starts:
        totals[start : start + size] += bell
    return {start: (bell / totals[start : start + size]).astype(np.float32) for start in starts.tolist()}
