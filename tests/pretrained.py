"""The pretrained models that tests load by name. Without the hub a test skips, except in CI, where it fails."""

import os

import pytest

from tests.support import needs

WHISPER = "openai/whisper-tiny"
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def file_of(model, name):
    try:
        return needs("huggingface_hub").hf_hub_download(model, name)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {model} from Hugging Face's hub")


def processor_of(model, **options):
    file_of(model, "config.json")
    return needs("transformers").AutoProcessor.from_pretrained(model, **options)
