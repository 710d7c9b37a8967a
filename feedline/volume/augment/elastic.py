"""An elastic warp: a cubic B-spline over control points. The second and the last but one lie on the patch's ends."""

import numpy as np

from feedline.compiled import Doubles, Integers

# Choi and Lee (2000): such a spline is one-to-one if no point moves further than this fraction of their spacing.
_UNFOLDED = 0.4
_NEWTON_STEPS = 12
_NUDGE = 1e-3


def folding_limits(size: Integers, points: int) -> Doubles:
    """How many voxels a control point may move along each axis."""
    return _UNFOLDED * (size - 1) / (points - 3)


def spline_weights(positions: Doubles, length: int, points: int) -> Doubles:
    """[..., points]: each control point's part in the displacement at these positions along one axis."""
    knots = 1 + np.clip(positions / max(length - 1, 1), 0, 1) * (points - 3)
    distances = np.abs(knots[..., None] - np.arange(points))
    return np.asarray((np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6)


def undisplaced(targets: Doubles, displacement: Doubles, size: Integers) -> Doubles:
    """The voxels p [rows, N, 3] for which p + the displacement at p is `targets`, by Newton's method."""
    # Row by row, so that no result depends on the others in its batch, and so on the world size.
    return np.array([_undisplaced(own, moves, size) for own, moves in zip(targets, displacement, strict=True)])


def _undisplaced(targets: Doubles, displacement: Doubles, size: Integers) -> Doubles:
    def displaced(voxels: Doubles) -> Doubles:
        x, y, z = (spline_weights(voxels[:, axis], size[axis], len(displacement)) for axis in range(3))
        return np.asarray(voxels + np.einsum("nj,nk,njkd->nd", y, z, np.tensordot(x, displacement, 1)))

    voxels = targets
    for _ in range(_NEWTON_STEPS):
        here = displaced(voxels)
        if np.abs(targets - here).max(initial=0) < 1e-5:
            break
        slopes = np.stack([(displaced(voxels + nudge) - here) / _NUDGE for nudge in _NUDGE * np.eye(3)], axis=-1)
        voxels = voxels + np.linalg.solve(slopes, (targets - here)[..., None])[..., 0]
    return voxels
