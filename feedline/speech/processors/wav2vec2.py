"""wav2vec2 and its relatives: the waveform, and labels for CTC."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers
from feedline.errors import ConfigError
from feedline.speech.config import FeatureSettings, ProcessorSettings
from feedline.speech.processors.processor import FieldValues, Processor


class Wav2Vec2Processor(Processor):
    input_name = "input_values"

    def __init__(self, settings: ProcessorSettings, config: Any, extractor: Any, stored: FeatureSettings) -> None:
        super().__init__(settings, config, extractor, stored)
        if keys := settings.changed("task", "language_field", "task_field"):
            raise ConfigError(
                f"`pipeline.processor.{keys[0]}` is for Whisper, which {settings.name} is not. Remove it."
            )
        if extractor.padding_value or extractor.padding_side != "right":
            raise ConfigError(
                f"`pipeline.processor`: {settings.name} pads otherwise than with zeros at the end, which feedline does "
                "not. Use its extractor in `pipeline.transforms`."
            )
        self.normalizes_waveform = bool(extractor.do_normalize)
        self._layers: list[tuple[int, int]] = list(zip(config.conv_kernel, config.conv_stride, strict=True))
        if getattr(config, "add_adapter", False):
            self._layers += [(1, config.adapter_stride)] * config.num_adapter_layers
        self._one_frame = 1
        for kernel, stride in reversed(self._layers):
            self._one_frame = (self._one_frame - 1) * stride + kernel

    def encode(self, tokenizer: Any, texts: list[str], field_values: FieldValues) -> list[list[int]]:
        if language := self.settings.language:
            try:
                tokenizer.set_target_lang(language)
            except (ValueError, AttributeError):
                raise ConfigError(
                    f"`pipeline.processor.language`: {self.settings.name} has no vocabulary for {language!r}. "
                    "Only a model with several, such as MMS, takes this key."
                ) from None
        return list(tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"])

    def unfit(
        self, shortest: Integers, longest: Integers, label_lengths: Integers, ctc_frames: Integers
    ) -> dict[str, NDArray[np.bool_]]:
        frames = shortest
        for kernel, stride in self._layers:
            frames = (frames - kernel) // stride + 1
        return {
            f"shorter than the model's first frame of {self._one_frame} samples": shortest < self._one_frame,
            "with more labels than CTC can align with the model's frames": ctc_frames > frames,
        }

    def attended(self, samples: NDArray[np.int32], is_real: NDArray[np.bool_]) -> NDArray[np.int32]:
        # Just too few for a frame, so that CTC has nothing to align in a filler row. With fewer the count is negative.
        return np.where(is_real, samples, np.int32(self._one_frame - 1))
