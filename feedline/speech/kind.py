"""Speech as a `Kind`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.config.source import SourceSettings
from feedline.kind import Kind
from feedline.speech import config

if TYPE_CHECKING:
    from feedline.batch import Batch, Collator, GraphDecoder, Ops
    from feedline.plan.split import Split
    from feedline.preprocess.preprocessor import Preprocessor
    from feedline.speech.stored import StoredSpeech
    from feedline.store.reader import Store
    from feedline.utils.preview import Strip


class SpeechKind(Kind):
    name = "speech"
    preprocess_settings = config.SpeechPreprocessSettings
    pipeline_settings = config.SpeechPipelineSettings
    augment_step = config.SpeechAugmentStep
    pipeline_options = (
        "shortest_first",
        "batch.seconds",
        "normalize: corpus",
        "normalize: utterance",
        "dtype: float16",
    )
    identifying_keys = ("preprocess.source.text_map", "preprocess.source.columns")

    def find_data_file(self, files: list[Path]) -> Path | None:
        from feedline.preprocess.speech.files import is_audio

        return next(filter(is_audio, files), None)

    def recognizes(self, source: SourceSettings, files: list[Path]) -> bool:
        from feedline.preprocess.speech.discover import names_audio

        return names_audio(source, files)

    def readable_files(self) -> str:
        from feedline.preprocess.speech.discover import WHAT_IS_READ

        return WHAT_IS_READ

    def layouts(self) -> list[str]:
        from feedline.preprocess.speech.discover import LAYOUTS

        return list(LAYOUTS)

    def preprocessor(self, settings: Any) -> Preprocessor:
        from feedline.preprocess.speech.preprocessor import SpeechPreprocessor

        return SpeechPreprocessor(settings)

    def collator(self, split: Split[Any]) -> Collator:
        from feedline.speech.collator import SpeechCollator

        return SpeechCollator(split)

    def graph_decoder(self, collator: Any, ops: Ops) -> GraphDecoder:
        from feedline.speech.graph import SpeechGraphDecoder

        return SpeechGraphDecoder(collator, ops)

    def read_example(self, store: Store, row: int) -> dict[str, Any]:
        return _stored(store).read_example(row)

    def describe(self, store: Store) -> dict[str, Any]:
        return _stored(store).describe()

    def prepare_mixture(self, store: Store) -> None:
        _stored(store).prepare_mixture()

    def preview(self, store: Store, batch: Batch, slot: int) -> Strip:
        from feedline.speech.preview import draw_spectrogram

        return draw_spectrogram(_stored(store), batch, slot)


def _stored(store: Store) -> StoredSpeech:
    from feedline.speech.stored import StoredSpeech

    return StoredSpeech(store)


KIND = SpeechKind()
