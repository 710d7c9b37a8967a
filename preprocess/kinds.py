"""Chooses the recipe for a config, and names the settings that a manifest records."""

from typing import Any

from feedline.config.schema import Config
from feedline.errors import ConfigError
from feedline.preprocess.recipe import Recipe
from feedline.preprocess.speech.recipe import SpeechRecipe


def recipe_for(config: Config) -> Recipe:
    source = config.preprocess.source
    if source is None:
        raise ConfigError(
            f"there is no source to build {config.dataset} from. "
            "Add `preprocess: {source: {path: FOLDER}}` to the config, or pass --source."
        )
    return SpeechRecipe(source, config.preprocess.speech)


def recorded_settings(config: Config) -> dict[str, Any]:
    """All that shapes the dataset. The source's path is not part of it, so a corpus can move."""
    return config.preprocess.model_dump(mode="json", exclude={"source": {"path"}, "max_rejected": True})
