"""Speech. `LogMel` and `Vocabulary` are public, for inference outside a pipeline."""

from feedline.speech.features import LogMel
from feedline.speech.vocabulary import Vocabulary

__all__ = ["LogMel", "Vocabulary"]
