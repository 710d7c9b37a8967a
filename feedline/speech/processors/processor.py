"""What every family of models supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers
from feedline.speech.config import FeatureSettings, ProcessorSettings

FieldValues = Callable[[str, str], Sequence[str]]
"""Given a field's name and the config key that names it, its text for each example."""


class Processor(ABC):
    input_name: str
    """The argument of the model's `forward`."""
    whisper: FeatureSettings | None = None
    """The features to compute. Without them, the input is the waveform."""
    normalizes_waveform = False
    frames: int | None = None
    """What the model pads every row to."""

    def __init__(self, settings: ProcessorSettings, config: Any, extractor: Any, stored: FeatureSettings) -> None:
        """`config` and `extractor` are those of transformers, and `stored` is how the dataset was made."""
        self.settings = settings
        self.config = config
        self.sample_rate: int = extractor.sampling_rate
        self.has_attention_mask = bool(extractor.return_attention_mask)
        self._stored = stored

    @abstractmethod
    def encode(self, tokenizer: Any, texts: list[str], field_values: FieldValues) -> list[list[int]]:
        """The labels of each text."""

    @abstractmethod
    def unfit(
        self, shortest: Integers, longest: Integers, label_lengths: Integers, ctc_frames: Integers
    ) -> dict[str, NDArray[np.bool_]]:
        """For each cause, the examples that the model cannot take. The first two are numbers of samples."""

    @abstractmethod
    def attended(self, samples: NDArray[np.int32], is_real: NDArray[np.bool_]) -> NDArray[np.int32]:
        """How many ones each row of `attention_mask` has."""

    def extractor_settings(self) -> dict[str, Any]:
        """The arguments of a `LogMel` that gives one row of the model's input."""
        features = self.whisper or FeatureSettings(sample_rate=self.sample_rate, channel=self._stored.channel)
        return features.model_dump() | {"model_input": self.input_name, "per_utterance": self.normalizes_waveform}
