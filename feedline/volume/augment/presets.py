"""Expands `nnunet` to plain steps: those of nnU-Net 2.8's default trainer."""

from collections.abc import Sequence
from typing import Any

from feedline.config.pipeline import AugmentStep
from feedline.volume.augment.settings import VolumeAugmentStep

# A 2-D patch whose sides differ by more than this would be mostly padding if it could turn freely.
_OBLONG = 1.5


def plain_steps(steps: Sequence[AugmentStep], size: Sequence[int]) -> list[AugmentStep]:
    """`size` is that of a patch, with two or three axes."""
    return [plain for step in steps for plain in (_nnunet(size) if step.name == "nnunet" else [step])]


def _nnunet(size: Sequence[int]) -> list[AugmentStep]:
    is_oblong_slice = len(size) == 2 and max(size) > _OBLONG * min(size)
    steps: list[dict[str, Any]] = [
        {
            "affine": {
                "degrees": 30,
                "in_plane_degrees": 15 if is_oblong_slice else 180,
                "rotation_probability": 0.2,
                "scale": [0.7, 1.4],
                "scale_probability": 0.2,
            }
        },
        {"gaussian_noise": {"std": [0, 0.1], "probability": 0.1}},
        {"gaussian_blur": {"sigma": [0.5, 1], "probability": 0.2, "channel_probability": 0.5}},
        {"intensity_scale": {"by": [0.75, 1.25], "per_channel": True, "probability": 0.15}},
        {"contrast": {"factor": [0.75, 1.25], "probability": 0.15}},
        {"low_resolution": {"scale": [0.5, 1], "in_plane": True, "probability": 0.25, "channel_probability": 0.5}},
        {"gamma": {"gamma": [0.7, 1.5], "invert": True, "probability": 0.1}},
        {"gamma": {"gamma": [0.7, 1.5], "probability": 0.3}},
        {"flip": {"axes": list(range(len(size))), "probability": 0.5}},
    ]
    return list(map(VolumeAugmentStep.model_validate, steps))
