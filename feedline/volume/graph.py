"""Patches from TFRecords, with TensorFlow's own operations."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.batch import Ops
from feedline.volume.collator import VolumeCollator
from feedline.volume.sampling import RandomSampler


class VolumeGraphDecoder:
    """A `GraphDecoder` whose items are patches in the stored type, so that a volume is parsed once."""

    def __init__(self, collator: VolumeCollator, ops: Ops) -> None:
        volumes = collator.volumes
        sampler = collator.sampler
        specs = collator.specs[0]
        self._per_volume = sampler.settings.per_volume if isinstance(sampler, RandomSampler) else None
        self._specs = specs
        self._dtypes = {"image": volumes.dtype} | ({"label": volumes.label_dtype} if "label" in specs else {})
        self._size = np.array(specs["image"].shape[1:4], np.int32)
        self._gain, self._bias = collator.normalization.terms[0, :2].astype(np.float32)
        self.item_bytes = sum(math.prod(specs[key].shape[1:]) * dtype.itemsize for key, dtype in self._dtypes.items())
        self.filler = {"transform": np.eye(4)}
        self._shapes = tf.constant(volumes.shapes[:, :3], tf.int32)
        if not self._per_volume:
            rows, corners = sampler.locate(np.arange(sampler.count), 0)
            self._corners = tf.constant(corners, tf.int32)
            self._bounds = tf.constant(np.searchsorted(rows, np.arange(len(volumes.shapes) + 1)))
        if "landmarks" in specs:
            landmarks, present = volumes.landmarks(np.arange(len(volumes.shapes)), specs["landmarks"].shape[1])
            self._landmarks = tf.constant(landmarks)
            self._present = tf.constant(present)

    def items(self, record: Any, row: Any) -> Any:
        raw = tf.io.parse_single_example(record, dict.fromkeys(self._dtypes, tf.io.FixedLenFeature([], tf.string)))
        shape = self._shapes[row]
        arrays = {}
        for key, dtype in self._dtypes.items():
            channels = self._specs[key].shape[4:]
            arrays[key] = tf.reshape(tf.io.decode_raw(raw[key], dtype), [*tf.unstack(shape), *channels])

        def cut(corner: Any) -> dict[str, Any]:
            window = tuple(slice(corner[axis], corner[axis] + self._size[axis]) for axis in range(3))
            return {"origin": corner} | {key: self._padded(array[window]) for key, array in arrays.items()}

        if self._per_volume:
            choices = tf.maximum(shape - self._size, 0) + 1
            corners = tf.random.uniform([self._per_volume, 3], 0, tf.int32.max, tf.int32) % choices
        else:
            corners = self._corners[self._bounds[row] : self._bounds[row + 1]]
        return tf.data.Dataset.from_tensor_slices(corners).map(cut)

    def decode(self, item: Any, row: Any) -> dict[str, Any]:
        shape = self._shapes[row]
        corner = item["origin"]
        # The batch pads it again, with zeros that have not been normalised.
        image = item["image"][: shape[0], : shape[1], : shape[2]]
        transform = tf.concat([tf.eye(4, 3), tf.cast(tf.concat([corner, [1]], 0), tf.float32)[:, None]], axis=1)
        image = tf.cast(tf.cast(image, tf.float32) * self._gain + self._bias, self._specs["image"].dtype)
        decoded: dict[str, Any] = item | {"image": image, "transform": transform, "volume_shape": shape}
        if "landmarks" in self._specs:
            present = self._present[row]
            points = tf.where(present[:, None], self._landmarks[row] - tf.cast(corner, tf.float64), 0)
            decoded |= {"landmarks": tf.cast(points, tf.float32), "landmark_mask": present}
        return decoded

    def _padded(self, patch: Any) -> Any:
        missing = tf.unstack(self._size - tf.shape(patch)[:3]) + [0] * (patch.shape.rank - 3)
        return tf.pad(patch, [[0, count] for count in missing])
