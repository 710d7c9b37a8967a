"""Speech. `LogMel` and `Vocabulary` are public, for inference outside a pipeline."""

from feedline.speech.features.extractor import LogMel
from feedline.speech.text.vocabulary import Vocabulary

__all__ = ["LogMel", "Vocabulary"]
