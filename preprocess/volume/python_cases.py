"""Makes a case of an example that a Python source gave."""

from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.sources.python_source import Arrays, PythonExample, texts_and_arrays
from feedline.preprocess.sources.source import digest
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.landmarks import Landmarks
from feedline.preprocess.volume.scan import Image

_EXPECTED = {
    "image": "[X, Y, Z] or [X, Y, Z, C]",
    "label": "[X, Y, Z], or as one value for a class",
    "target": "[X, Y, Z] or [X, Y, Z, C], or as a field with fewer axes",
    "affine": "[4, 4]",
    "spacing": "one or three lengths above 0, in mm",
    "landmarks": "[N, 3] finite numbers",
}
_MOST_AXES_OF_A_FIELD = {"label": 1, "target": 2}


def is_field_value(key: str, value: Any) -> bool:
    """Whether something under `label` or `target` is too small for a volume: a class, a number, or a list of them."""
    try:
        return key in _MOST_AXES_OF_A_FIELD and np.ndim(value) <= _MOST_AXES_OF_A_FIELD[key]
    except ValueError:  # Ragged lists, which are refused later.
        return False


def python_case(example: PythonExample, reserved: tuple[str, ...], landmark_space: str | None) -> VolumeSource:
    own = [key for key in _EXPECTED if not is_field_value(key, example.values.get(key))]
    fields = dict(example.fields(own, reserved))
    subject = fields.pop("subject", None)
    arrays = _checked_arrays({key: example.values.get(key) for key in own}, example.name)
    geometry: Arrays = {key: arrays[key] for key in ("affine", "spacing") if key in arrays}
    spooled = {
        key: example._replace(values={"voxels": arrays[key], **geometry}).spooled({})
        for key in ("image", "label", "target")
        if key in arrays
    }
    images = {key: Image(Path(example.name), spooled=each) for key, each in spooled.items()}
    points = tuple(map(tuple, arrays.get("landmarks", np.empty(0)).astype(float).tolist()))
    landmarks = Landmarks(example.name, points, landmark_space or "voxel") if points else None
    case = VolumeSource(
        example.id,
        example.name,
        {"subject": subject} if isinstance(subject, str) and subject else {},
        size=sum(each.size for each in spooled.values()),
        split=example.split,
        images=(images["image"],),
        label=images.get("label"),
        targets=(images["target"],) if "target" in images else (),
        landmarks=landmarks,
        content=digest(
            [[each.content for each in spooled.values()], landmarks and landmarks[1:], *spooled.keys() & {"target"}]
        ),
    )
    return case.with_fields(fields)


def _checked_arrays(values: dict[str, Any], name: str) -> Arrays:
    texts, arrays = texts_and_arrays(values, name)
    if texts:
        key = next(iter(texts))
        raise BadFile(name, f"has text under {key!r}; read the file in your source, and give {_EXPECTED[key]}")
    if "image" not in arrays:
        raise BadFile(name, f"has no `image`; give its voxels as {_EXPECTED['image']}")
    if "affine" in arrays and "spacing" in arrays:
        raise BadFile(name, "has both `affine` and `spacing`; give one, since an affine holds the spacing")
    for key, array in arrays.items():
        if not _is_usable(key, array):
            raise BadFile(name, f"has an unusable {key!r} of shape {list(array.shape)}; give it as {_EXPECTED[key]}")
    if "spacing" in arrays:
        arrays["spacing"] = np.broadcast_to(arrays["spacing"], 3)
    return arrays


def _is_usable(key: str, array: np.ndarray[Any, Any]) -> bool:
    if key == "affine":
        return bool(array.shape == (4, 4))
    if key == "spacing":
        return array.shape in ((), (3,)) and bool((array > 0).all())
    if key == "landmarks":
        return not array.size or (array.shape[1:] == (3,) and bool(np.isfinite(array).all()))
    return array.ndim in (3, 4)
