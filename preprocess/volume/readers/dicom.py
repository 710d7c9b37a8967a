"""Stacks a DICOM series into a volume, or says why its slices form none."""

from pathlib import Path

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.volume.readers import Image
from feedline.preprocess.volume.readers.dicom_frames import Frame, read_frames
from feedline.preprocess.volume.scan import LPS_TO_RAS, Scan, check_size

# Scanners round what they write: positions to 0.01 mm or so, and cosines to a few digits.
_SAME_POSITION_MM = 0.01
_GAP_SHARE = 0.02
_GAP_MM = 0.02
_SAME_COSINE = 1e-3


def read(image: Image) -> Scan:
    path = image.path
    frames = []
    for file in image.slices:
        frames += read_frames(file)
        check_size(path, (len(frames), *frames[0].pixels.shape))
    first = frames[0]
    _check_alike(path, frames)
    normal = np.cross(*first.directions)
    stacks = _by_position(path, sorted(frames, key=lambda frame: float(frame.position @ normal)), normal)

    affine = np.eye(4)
    affine[:3, :2] = first.directions.T * first.spacing
    affine[:3, 3] = stacks[0][0].position
    # From the positions, not the normal, so that a tilted gantry gives a sheared grid and not a wrong one.
    affine[:3, 2] = _even_step(path, stacks) if len(stacks) > 1 else normal * first.thickness
    rows, columns, samples = first.pixels.shape
    dtype = np.result_type(*{frame.pixels.dtype for frame in frames}).newbyteorder("=")
    voxels = np.empty((len(stacks), rows, columns, len(stacks[0]) * samples), dtype)
    for target, stack in zip(voxels, stacks, strict=True):
        np.concatenate([frame.pixels for frame in stack], axis=2, out=target)
    notes = ["DICOM series whose repeated positions became channels"] if len(stacks[0]) > 1 else []
    return Scan(voxels.transpose(2, 1, 0, 3), LPS_TO_RAS @ affine, notes=notes)


def _check_alike(path: Path, frames: list[Frame]) -> None:
    first = frames[0]
    if any(np.abs(frame.directions - first.directions).max() > _SAME_COSINE for frame in frames):
        raise BadFile(
            path, "its slices have different orientations, as in a localiser; put each stack in its own folder"
        )
    if any(
        frame.pixels.shape != first.pixels.shape or not np.allclose(frame.spacing, first.spacing, 1e-3)
        for frame in frames
    ):
        raise BadFile(path, "its slices differ in size or pixel spacing; put each stack in its own folder")


def _by_position(path: Path, ordered: list[Frame], normal: np.ndarray) -> list[list[Frame]]:
    stacks = [[ordered[0]]]
    for frame in ordered[1:]:
        if (frame.position - stacks[-1][0].position) @ normal > _SAME_POSITION_MM:
            stacks.append([])
        stacks[-1].append(frame)
    counts = sorted({len(stack) for stack in stacks})
    if len(counts) > 1:
        raise BadFile(
            path,
            f"has repeated positions, with {counts[0]} images at some and {counts[-1]} at others; "
            "remove the copies, or add the missing files",
        )
    if any(len({frame.repeat_key for frame in stack}) < len(stack) for stack in stacks):
        raise BadFile(path, "has repeated positions with no number or time that orders them; remove the copies")
    if any(np.abs(frame.position - stack[0].position).max() > _GAP_MM for stack in stacks for frame in stack):
        raise BadFile(path, "has slices that lie side by side in one plane; put each stack in its own folder")
    return [sorted(stack, key=lambda frame: frame.repeat_key) for stack in stacks]


def _even_step(path: Path, stacks: list[list[Frame]]) -> np.ndarray:
    positions = np.array([stack[0].position for stack in stacks])
    step: np.ndarray = (positions[-1] - positions[0]) / (len(positions) - 1)
    astray = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1).max()
    if astray > max(_GAP_SHARE * float(np.linalg.norm(step)), _GAP_MM):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        raise BadFile(
            path,
            f"has uneven slice gaps, from {gaps.min():.3g} to {gaps.max():.3g} mm, with a slice {astray:.2g} mm off a "
            "regular grid; add the missing slices, or resample the series with dcm2niix",
        )
    return step
