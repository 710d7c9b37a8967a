"""A CTC speech recogniser: a strided convolution, stacked recurrent layers, and a softmax over the vocabulary."""

from typing import Any, Literal

import keras
from keras import layers, ops

from feedline.errors import ConfigError
from feedline.speech.text.vocabulary import Vocabulary

_CELLS = {"gru": layers.GRU, "lstm": layers.LSTM}


@keras.saving.register_keras_serializable("feedline")
class SpeechRNN(keras.Model):  # type: ignore[misc]
    """A recurrent CTC speech recogniser. It takes a speech batch as it is, and has its own loss.

    A row's result does not depend on how far it is padded.

    Args:
        vocabulary_size: `len(builder.vocabulary())`.
        cell: `gru` or `lstm`.
        units: The width of the convolution, and of each recurrent layer in each direction.
        depth: The number of recurrent layers.
        bidirectional: Whether each layer also reads backwards.
        stride: How many input frames make one output frame. It must equal the config's `pipeline.ctc_stride`.
        dropout: The dropout rate after each recurrent layer.
        blank_id: The vocabulary's `blank_id`, if it keeps a pretrained model's ids.
        **options: Passed to `keras.Model`, such as `name` or `dtype`.

    Raises:
        ConfigError: `cell` is unknown, a size is below 1, or `dropout` is not from 0 to below 1.

    Example:
        >>> model = feedline.models.SpeechRNN(len(builder.vocabulary()), units=128)
        >>> model.compile("adam")
        >>> model.fit(builder.pipeline("train").as_keras(), epochs=10)
    """

    def __init__(
        self,
        vocabulary_size: int,
        *,
        cell: Literal["gru", "lstm"] = "gru",
        units: int = 256,
        depth: int = 3,
        bidirectional: bool = True,
        stride: int = 1,
        dropout: float = 0.0,
        blank_id: int = Vocabulary.blank_id,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if cell not in _CELLS:
            raise ConfigError(f"SpeechRNN: cell is {cell!r}; use one of: {', '.join(_CELLS)}")
        if min(vocabulary_size, units, depth, stride) < 1 or not 0 <= dropout < 1:
            raise ConfigError("SpeechRNN: sizes and stride must be at least 1, and dropout from 0 to below 1")
        self.vocabulary_size = vocabulary_size
        self.cell = cell
        self.units = units
        self.depth = depth
        self.bidirectional = bidirectional
        self.stride = stride
        self.dropout = dropout
        self.blank_id = blank_id

        def recurrent(count: int) -> list[Any]:
            # Any other activation, recurrent dropout or unrolling would rule out cuDNN.
            return [_CELLS[cell](units, return_sequences=True) for _ in range(count)]

        # Fixed padding, because "same" shifts the window by an amount that depends on the padded length.
        half_window = max(stride, 2)
        self.pad = layers.ZeroPadding1D(half_window)
        self.convolution = layers.Conv1D(units, 2 * half_window + 1, strides=stride, activation="relu")
        self.forward_layers = recurrent(depth)
        self.backward_layers = recurrent(depth if bidirectional else 0)
        self.drop = layers.Dropout(dropout)
        self.classifier = layers.Dense(vocabulary_size, dtype="float32")

    def build(self, shapes: dict[str, Any]) -> None:
        self.convolution.build((None, None, shapes["features"][-1]))
        width = self.units * (2 if self.bidirectional else 1)
        for stack in (self.forward_layers, self.backward_layers):
            for level, layer in enumerate(stack):
                layer.build((None, None, width if level else self.units))
        self.classifier.build((None, None, width))

    def call(self, batch: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Compute the logits of a batch.

        Args:
            batch: A dict with `features` and `feature_lengths`.
            training: Whether dropout applies.

        Returns:
            `logits` as [rows, frames, vocabulary], and their `lengths` without padding.
        """
        hidden = self.convolution(self.pad(ops.cast(batch["features"], self.compute_dtype)))
        lengths = (ops.cast(batch["feature_lengths"], "int32") + self.stride - 1) // self.stride
        # A mask turns cuDNN off on JAX and torch. None is needed while padding comes last, so the backward direction
        # reads each row reversed within its own length.
        mirror = _mirrored_positions(lengths, ops.shape(hidden)[1])
        for level, forward in enumerate(self.forward_layers):
            outputs = [forward(hidden, training=training)]
            if self.bidirectional:
                backward = self.backward_layers[level](_reorder(hidden, mirror), training=training)
                outputs.append(_reorder(backward, mirror))
            hidden = self.drop(ops.concatenate(outputs, axis=-1), training=training)
        return {"logits": self.classifier(hidden), "lengths": lengths}

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        """CTC loss over true lengths, summed over this rank's real rows and divided by the global batch's."""
        # On torch, Keras hands a batch over as it came, and a NumPy array does not mix with tensors.
        tokens = ops.convert_to_tensor(x["tokens"])
        token_lengths = ops.convert_to_tensor(x["token_lengths"])
        within = ops.expand_dims(ops.arange(ops.shape(tokens)[1]), 0) < ops.expand_dims(token_lengths, 1)
        repeats = ops.sum(ops.cast(ops.logical_and(tokens[:, 1:] == tokens[:, :-1], within[:, 1:]), "int32"), axis=1)
        # Evaluation splits are not filtered, and a row that CTC cannot align has no finite loss.
        alignable = token_lengths + repeats <= y_pred["lengths"]
        losses = ops.ctc_loss(
            tokens, y_pred["logits"], ops.where(alignable, token_lengths, 0), y_pred["lengths"], self.blank_id
        )
        weights = ops.where(alignable, ops.cast(x["weight"], "float32"), 0.0)
        return ops.sum(losses * weights) / ops.cast(x["global_weight"], "float32")

    def get_config(self) -> dict[str, Any]:
        own = ("vocabulary_size", "cell", "units", "depth", "bidirectional", "stride", "dropout", "blank_id")
        return {"name": self.name, "dtype": self.dtype_policy.name, **{name: getattr(self, name) for name in own}}


def _mirrored_positions(lengths: Any, width: Any) -> Any:
    """Flat positions in [rows * width] that reverse each row within its length and leave its padding in place."""
    positions = ops.expand_dims(ops.arange(width), 0)
    lengths = ops.expand_dims(lengths, 1)
    row_starts = ops.expand_dims(ops.arange(ops.shape(lengths)[0]), 1) * width
    return row_starts + ops.where(positions < lengths, lengths - 1 - positions, positions)


def _reorder(sequences: Any, positions: Any) -> Any:
    return ops.take(ops.reshape(sequences, (-1, sequences.shape[-1])), positions, axis=0)
