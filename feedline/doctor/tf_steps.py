"""What a Keras subject needs of TensorFlow."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from feedline.compat.keras import build_for_training
from feedline.doctor.tensors import arrays

if TYPE_CHECKING:
    from feedline.doctor.keras_subject import KerasSubject


def traced(subject: "KerasSubject") -> Any:
    """The whole step, optimiser included, as a function that has not been traced before."""
    model = subject.model
    step = model.train_step if subject.training else model.predict_step
    return tf.function(lambda batch: model.distribute_strategy.run(step, args=(batch,)))


def build(subject: "KerasSubject", batch: Any) -> None:
    model = subject.model
    strategy = subject.model.distribute_strategy
    # A model with a step of its own may have no `call`, and one that runs eagerly may not be traceable.
    try:
        with strategy.scope():
            if subject.training:
                build_for_training(model, strategy.experimental_local_results(batch)[0])
            elif not model.built:
                model(subject.inputs_of(strategy.experimental_local_results(batch)[0]))
    except Exception:
        with contextlib.suppress(Exception):  # The first step then raises it as it would in `fit`.
            traced(subject).get_concrete_function(batch)


def cached(model: Any, batches: Sequence[Any], like: Any) -> Any:
    """Those batches without end, typed and placed as those of the dataset `like`, so that the same graph runs."""
    strategy = model.distribute_strategy
    if isinstance(like, tf.distribute.DistributedDataset):
        parts = [part for batch in batches for part in strategy.experimental_local_results(batch)]
        return strategy.distribute_datasets_from_function(lambda context: _cycle(parts))
    dataset = tf.data.experimental.from_variant(tf.data.experimental.to_variant(_cycle(batches)), like.element_spec)
    places = {getattr(array, "backing_device", "CPU:0") for array in arrays(batches[0])}
    device = next((place for place in places if not place.endswith("CPU:0")), None)
    return dataset.apply(tf.data.experimental.prefetch_to_device(device, 2)) if device else dataset


def _cycle(batches: Sequence[Any]) -> Any:
    with tf.device("CPU:0"):
        singles = map(tf.data.Dataset.from_tensors, batches)
        return functools.reduce(tf.data.Dataset.concatenate, singles).repeat()
