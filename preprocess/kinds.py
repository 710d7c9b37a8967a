"""Chooses the recipe for a config, and names the settings that a manifest records."""

from typing import Any

from feedline.config.schema import Config, PreprocessSettings, SourceSettings
from feedline.errors import ConfigError, DataError
from feedline.preprocess.recipe import Discovery, Recipe
from feedline.preprocess.speech import discover as speech_layouts
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.recipe import SpeechRecipe
from feedline.preprocess.volume import discover as volume_layouts
from feedline.preprocess.volume.files import is_dicom, is_volume
from feedline.preprocess.volume.recipe import VolumeRecipe
from feedline.preprocess.walk import describe_files, list_files

# Each kind also has a section of `preprocess` under its own name.
_SOURCE_KEYS = {"speech": ("text_map",), "volume": ("images", "labels", "landmarks", "landmark_space")}
_LAYOUTS = {"speech": list(speech_layouts.LAYOUTS), "volume": list(volume_layouts.LAYOUTS)}


def recipe_for(config: Config) -> Recipe:
    settings, source = config.preprocess, config.preprocess.source
    if source is None:
        raise ConfigError(
            f"there is no source to build {config.dataset} from. "
            "Add `preprocess: {source: {path: FOLDER}}` to the config, or pass --source."
        )
    if (_configured_kind(settings, source) or _detected_kind(source)) == "volume":
        return VolumeRecipe(source, settings.volume)
    return SpeechRecipe(source, settings.speech)


def recorded_settings(config: Config, kind: str) -> dict[str, Any]:
    """All that shapes a dataset of this kind. Paths are not part of it, so a corpus can move."""
    others = [other for other in _SOURCE_KEYS if other != kind]
    source_keys = {"path", "images", "labels", "landmarks", *(key for other in others for key in _SOURCE_KEYS[other])}
    left_out: dict[str, Any] = {"source": source_keys, **dict.fromkeys(("kind", "max_rejected", *others), True)}
    return config.preprocess.model_dump(mode="json", exclude=left_out)


def _configured_kind(settings: PreprocessSettings, source: SourceSettings) -> str | None:
    signs: dict[str, str] = {settings.kind: "kind"} if settings.kind else {}
    for kind, keys in _SOURCE_KEYS.items():
        if used := [*settings.changed(kind), *(f"source.{key}" for key in source.changed(*keys))]:
            signs.setdefault(kind, used[0])
    if source.layout:
        owners = [kind for kind, names in _LAYOUTS.items() if source.layout.lower() in names]
        if not owners:
            known = dict.fromkeys(name for names in _LAYOUTS.values() for name in names)
            raise ConfigError(f"`preprocess.source.layout` is {source.layout!r}; use one of: {', '.join(known)}")
        if len(owners) == 1:
            signs.setdefault(owners[0], "source.layout")
    if len(signs) > 1:
        clash = " and ".join(f"`preprocess.{key}` is for {kind} data" for kind, key in signs.items())
        raise ConfigError(f"{clash}. A dataset holds one kind, so remove one of them.")
    return next(iter(signs), None)


def _detected_kind(source: SourceSettings) -> str:
    if source.root.is_file() and volume_layouts.takes_file(source.root):
        return "volume"
    files = list_files(source.root, Discovery())
    audio = next((path for path in files if is_audio(path)), None)
    # Speech corpora often keep features or embeddings in .npy files.
    volume = next((path for path in files if is_volume(path) and not (audio and path.suffix == ".npy")), None)
    if audio and volume:
        raise ConfigError(
            f"{source.root} holds both audio ({audio.name}) and volumes ({volume.name}). "
            "Choose with `preprocess.kind: speech` or `volume`."
        )
    if audio:
        return "speech"
    if volume or any(map(is_dicom, files)):
        return "volume"
    raise DataError(
        f"{source.root} holds no corpus. It has {describe_files(files)}. Give a folder of .flac or .wav files, "
        f"LibriSpeech with its .trans.txt files, or {volume_layouts.WHAT_IS_READ}."
    )
