"""Whisper: 30 s of log-mels, and labels that start with the language and the task."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers
from feedline.errors import ConfigError
from feedline.speech.config import FeatureSettings, ProcessorSettings
from feedline.speech.features.whisper import padded_frames, padded_samples
from feedline.speech.processors.processor import FieldValues, Processor

# The extractor's mel filters end here, whatever its rate.
_TOP_HZ = 8000


class WhisperProcessor(Processor):
    input_name = "input_features"
    whisper: FeatureSettings

    def __init__(self, settings: ProcessorSettings, config: Any, extractor: Any, stored: FeatureSettings) -> None:
        super().__init__(settings, config, extractor, stored)
        if extractor.dither or extractor.padding_value or extractor.sampling_rate < 2 * _TOP_HZ:
            raise ConfigError(
                f"`pipeline.processor`: {settings.name} asks for dither, a padding other than silence, or a rate below "
                "16 kHz, which feedline's Whisper features lack. Use its extractor in `pipeline.transforms`."
            )
        self.whisper = FeatureSettings.model_validate(
            {
                "sample_rate": extractor.sampling_rate,
                "channel": stored.channel,
                "mels": extractor.feature_size,
                "window_samples": extractor.n_fft,
                "hop_samples": extractor.hop_length,
                "max_hz": _TOP_HZ,
                "whisper": {"seconds": extractor.chunk_length},
            }
        )
        self.frames = padded_frames(self.whisper)

    def encode(self, tokenizer: Any, texts: list[str], field_values: FieldValues) -> list[list[int]]:
        settings = self.settings
        languages, tasks = (
            field_values(field, f"processor.{key}_field") if field else [value] * len(texts)
            for key, value, field in (
                ("language", settings.language, settings.language_field),
                ("task", settings.task, settings.task_field),
            )
        )
        pairs = list(zip(languages, tasks, strict=True))
        prefixes = {pair: self._prefix(tokenizer, *pair) for pair in set(pairs)}
        words = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return [[*prefixes[pair], *ids, tokenizer.eos_token_id] for pair, ids in zip(pairs, words, strict=True)]

    def _prefix(self, tokenizer: Any, language: str | None, task: str | None) -> list[int]:
        """Without the start token, which the model adds itself."""
        name = self.settings.name
        if task and (task := task.strip().lower()) not in ("transcribe", "translate"):
            raise ConfigError(f"`pipeline.processor`: {name} has no task {task!r}. Write transcribe or translate.")
        # Corpora write locales, such as zh-CN and en_us.
        code = language and language.strip().replace("_", "-").partition("-")[0]
        try:
            tokenizer.set_prefix_tokens(code, task)
            prefix: list[int] = tokenizer.prefix_tokens[1:]
        except ValueError:
            prefix = []
        # A language that is newer than the model would get the id of whatever follows its own languages.
        if not prefix or (code and tokenizer.convert_ids_to_tokens(prefix[0]) in ("<|translate|>", "<|transcribe|>")):
            raise ConfigError(
                f"`pipeline.processor`: {name} has no language {language!r}. Write its English name or its code, such "
                "as german or de, or leave those examples out with `pipeline.where`."
            )
        return prefix

    def unfit(
        self, shortest: Integers, longest: Integers, label_lengths: Integers, ctc_frames: Integers
    ) -> dict[str, NDArray[np.bool_]]:
        most = padded_samples(self.whisper)
        labels = self.config.max_target_positions
        return {
            f"longer than the model's {most / self.sample_rate:g} s": longest > most,
            f"with more labels than the model's {labels}": label_lengths > labels,
        }

    def attended(self, samples: NDArray[np.int32], is_real: NDArray[np.bool_]) -> NDArray[np.int32]:
        return -(-samples // np.int32(self.whisper.hop))
