"""Reads a model's settings and tokenizer through transformers. No weights are downloaded."""

import os
from typing import Any

from feedline.errors import ConfigError, SetupError, require_extra
from feedline.speech.config import FeatureSettings, ProcessorSettings
from feedline.speech.processors.processor import Processor
from feedline.speech.processors.wav2vec2 import Wav2Vec2Processor
from feedline.speech.processors.whisper import WhisperProcessor

_WAV2VEC2_FAMILY = (
    *("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"),
    *("sew", "sew-d", "unispeech", "unispeech-sat"),
)
_PROCESSORS: dict[str, type[Processor]] = {"whisper": WhisperProcessor} | dict.fromkeys(
    _WAV2VEC2_FAMILY, Wav2Vec2Processor
)
_MODEL_OF_EXTRACTOR = {"WhisperFeatureExtractor": "whisper", "Wav2Vec2FeatureExtractor": "wav2vec2"}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json")


def load_processor(settings: ProcessorSettings, stored: FeatureSettings) -> Processor:
    require_extra("transformers", "transformers", "`pipeline.processor`")
    import transformers

    name = settings.name
    if os.path.isabs(name) and not os.path.isdir(name):
        raise ConfigError(f"`pipeline.processor`: {name} is not a folder. Give the one that holds the model's files.")
    # `processor.save_pretrained` writes no config.json, and the family's defaults then stand in for it.
    has_config = not os.path.isdir(name) or os.path.exists(os.path.join(name, "config.json"))
    described = _loaded(name, transformers.PretrainedConfig.get_config_dict)[0] if has_config else {}
    model_type = described.get("model_type")
    extractor = None
    if model_type is None or model_type in _PROCESSORS:
        extractor = _loaded(name, transformers.AutoFeatureExtractor.from_pretrained, trust_remote_code=False)
    usual = _MODEL_OF_EXTRACTOR.get(type(extractor).__name__)
    if usual is None or _PROCESSORS[usual] is not _PROCESSORS[model_type or usual]:
        found = (
            f"has the extractor {type(extractor).__name__}" if extractor else f"is a model of the type {model_type!r}"
        )
        raise ConfigError(
            f"`pipeline.processor`: {name} {found}, which is not supported. The supported types are: "
            f"{', '.join(_PROCESSORS)}. For another, set `output: audio`, and call its processor in `transforms`."
        )
    config = transformers.CONFIG_MAPPING[model_type or usual].from_dict(described)
    return _PROCESSORS[usual](settings, config, extractor, stored)


def load_tokenizer(name: str) -> Any:
    """None for a model that was only pretrained, and has none."""
    import transformers

    def find(name: str) -> list[str]:
        return [file for file in _TOKENIZER_FILES if transformers.utils.has_file(name, file)]

    if not _loaded(name, find):
        return None
    tokenizer = _loaded(name, transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
    _loaded(name, lambda _: tokenizer("a"))  # One for phonemes imports its phonemizer only now.
    return tokenizer


def _loaded(name: str, load: Any, **options: Any) -> Any:
    try:
        return load(name, **options)
    except ImportError as error:
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"`pipeline.processor`: {name} needs a package that is not installed. {cause}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = " ".join(str(error).partition("\n")[0].split())[:300]
        if os.path.isdir(name):
            raise ConfigError(
                f"`pipeline.processor`: {name} cannot be read ({cause}). Save the model's processor there."
            ) from None
        raise SetupError(
            f"`pipeline.processor`: {name} is no folder, and cannot be loaded from Hugging Face's hub ({cause}). "
            "Check the name and the network, or give a folder."
        ) from None
