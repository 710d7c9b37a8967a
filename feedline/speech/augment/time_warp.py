"""SpecAugment's time warp, as Lhotse does it: one point moves, and the frames on either side are resized to fit."""

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.speech.augment.settings import TimeWarp

# The parameter of the cubic in torch's `bicubic`.
_A = -0.75


def draw_warps(step: TimeWarp, draws: Doubles, lengths: NDArray[np.int32]) -> Integers:
    """[rows, 2]: the frame that moves, and where to. They are equal where there is no warp."""
    choices = lengths - 2 * step.window - 1
    centres = step.window + 1 + (draws[:, 1] * choices).astype(np.int64)
    moved = centres - step.window + (draws[:, 2] * (2 * step.window + 1)).astype(np.int64)
    return np.stack([centres, moved], axis=1) * ((choices > 0) & (draws[:, 0] < step.probability))[:, None]


@kernel(inner=True, counts_references=False)
def warp_time(frames: Floats, centre: int, moved: int, out: Floats) -> None:
    _resize(frames[:centre], out[:moved])
    _resize(frames[centre:], out[moved:])


@kernel(inner=True, counts_references=False)
def _resize(frames: Floats, out: Floats) -> None:
    last = len(frames) - 1
    step = len(frames) / len(out)
    for frame in range(len(out)):
        position = (frame + 0.5) * step - 0.5
        below = int(position + 1) - 1
        past = position - below
        first = frames[max(below - 1, 0)]
        second = frames[max(below, 0)]
        third = frames[min(below + 1, last)]
        fourth = frames[min(below + 2, last)]
        weights = (_far(past + 1), _near(past), _near(1 - past), _far(2 - past))
        target = out[frame]
        for mel in range(len(target)):
            inner = second[mel] * weights[1] + third[mel] * weights[2]
            target[mel] = inner + (first[mel] * weights[0] + fourth[mel] * weights[3])


@kernel(inner=True)
def _near(distance: float) -> np.float32:
    return np.float32(((_A + 2) * distance - (_A + 3)) * distance * distance + 1)


@kernel(inner=True)
def _far(distance: float) -> np.float32:
    return np.float32(_A * (((distance - 5) * distance + 8) * distance - 4))
