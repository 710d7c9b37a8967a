"""Speech as a `Kind`."""

from pathlib import Path

from feedline.kind import Kind
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, is_audio
from feedline.speech import config
from feedline.speech.augment.settings import SpeechAugmentStep
from feedline.utils.lazy import imported


class SpeechKind(Kind):
    name = "speech"
    preprocess_settings = config.SpeechPreprocessSettings
    pipeline_settings = config.SpeechPipelineSettings
    augment_step = SpeechAugmentStep
    pipeline_options = (
        "shortest_first",
        "batch.seconds",
        "masks",
        "normalize: corpus",
        "normalize: utterance",
        "dtype: float16",
    )
    identifying_keys = tuple(
        f"preprocess.source.{key}" for key in ("text_map", "columns", "audio", "transcripts", "target", "sample_rate")
    )
    readable_files = imported("feedline.preprocess.speech.discover:WHAT_IS_READ")
    layouts = imported("feedline.preprocess.speech.discover:LAYOUTS")
    suffixes = AUDIO_SUFFIXES
    self_contained_suffixes = AUDIO_SUFFIXES

    recognizes = imported("feedline.preprocess.speech.discover:names_audio")
    preprocessor = imported("feedline.preprocess.speech.preprocessor:SpeechPreprocessor")
    collator = imported("feedline.speech.processors.collator:speech_collator")
    graph_decoder = imported("feedline.speech.graph:SpeechGraphDecoder")
    read_example = imported("feedline.speech.stored:read_example")
    describe = imported("feedline.speech.stored:describe")
    prepare_mixture = imported("feedline.speech.stored:prepare_mixture")
    preview = imported("feedline.speech.preview:draw_spectrogram")

    def find_data_file(self, files: FileList) -> Path | None:
        return next(filter(is_audio, files.with_endings(*AUDIO_SUFFIXES)), None)


KIND = SpeechKind()
