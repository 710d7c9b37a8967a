"""Applies the steps that need a whole patch to a batch, in one compiled call. Each works in place on [X, Y, Z]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import store_nearest
from feedline.plan.order import mix
from feedline.volume.augment.blur import blur
from feedline.volume.augment.low_resolution import lower_resolution
from feedline.volume.augment.tone_curves import change_contrast, change_gamma
from feedline.volume.intensity import draw_noise

BLUR, CONTRAST, LOW_RESOLUTION, GAMMA, NOISE, SHIFT = range(6)


@kernel(release_gil=True)
def apply_filters(patches: Floats, numbers: Integers, parameters: Doubles, axes: Integers) -> None:
    """`patches` is [rows, C, X, Y, Z], and `parameters` [steps, rows, C, 4], of which the first says whether to.

    `axes` says which of three parameters belongs to each of X, Y and Z.
    """
    for slot in range(patches.shape[0]):
        for channel in range(patches.shape[1]):
            patch = patches[slot, channel]
            for step, number in enumerate(numbers):
                chosen = parameters[step, slot, channel, 0]
                values = parameters[step, slot, channel, 1:]
                by_axis = (values[axes[0]], values[axes[1]], values[axes[2]])
                if not chosen:
                    continue
                if number == BLUR:
                    blur(patch, by_axis)
                elif number == CONTRAST:
                    change_contrast(patch.reshape(-1), values[0], values[1] != 0)
                elif number == LOW_RESOLUTION:
                    lower_resolution(patch, by_axis)
                elif number == GAMMA:
                    change_gamma(patch.reshape(-1), values[0], values[1] != 0, values[2] != 0)
                elif number == SHIFT:
                    patch += np.float32(values[0])
                else:
                    _add_noise(patch, np.float32(values[0]), np.uint64(values[1]))


@kernel(release_gil=True)
def store_patches(patches: Floats, channels_first: bool, to_half: bool, out: NDArray[Any]) -> None:
    """Copy [rows, C, voxels] to the flat rows of a batch that has another dtype, or its channels last."""
    _, channels, voxels = patches.shape
    for slot in range(len(patches)):
        target = out[slot]
        if channels_first:
            source = patches[slot].reshape(-1)
            for position in range(len(source)):
                store_nearest(target, position, source[position], to_half)
            continue
        for voxel in range(voxels):
            for channel in range(channels):
                store_nearest(target, voxel * channels + channel, patches[slot, channel, voxel], to_half)


@kernel(inner=True)
def _add_noise(patch: Floats, sigma: np.float32, seed: np.uint64) -> None:
    noise = np.empty(patch[0].size + 3, np.float32)
    for x in range(len(patch)):
        plane = patch[x].reshape(-1)
        draw_noise(mix(seed, x), 0, len(plane), noise)
        for position in range(len(plane)):
            plane[position] += sigma * noise[position]
