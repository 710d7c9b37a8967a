"""Speech. `LogMel` and `Vocabulary` are public, for inference outside a pipeline."""

from typing import TYPE_CHECKING

from feedline.utils.lazy import lazy_attributes

if TYPE_CHECKING:
    from feedline.speech.features.extractor import LogMel
    from feedline.speech.text.vocabulary import Vocabulary

__all__ = ["LogMel", "Vocabulary"]
__getattr__ = lazy_attributes(__name__, {"LogMel": "features.extractor", "Vocabulary": "text.vocabulary"})
