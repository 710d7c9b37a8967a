"""Chooses the recipe for a config, and names the settings that a manifest records."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.config.schema import Config, PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.config.values import PORTABLE
from feedline.errors import ConfigError, DataError
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.series import files as series_files
from feedline.preprocess.sources.walk import Listing, describe_files
from feedline.preprocess.speech import discover as speech_layouts
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.volume import discover as volume_layouts
from feedline.preprocess.volume.files import is_dicom, is_volume

# Most kinds also have a section of `preprocess` under their own name.
_SOURCE_KEYS = {
    "speech": ("text_map", "columns"),
    "volume": ("images", "labels", "landmarks", "landmark_space"),
    "series": (),
}
_LAYOUTS = {"speech": list(speech_layouts.LAYOUTS), "volume": list(volume_layouts.LAYOUTS)}


def preprocessor_of(kind: str, settings: PreprocessSettings) -> Preprocessor:
    module = importlib.import_module(f"feedline.preprocess.{kind}.preprocessor")
    preprocessor: Preprocessor = getattr(module, f"{kind.title()}Preprocessor")(settings)
    return preprocessor


def preprocessor_for(config: Config, sources: Sequence[SourceSettings], listings: Sequence[Listing]) -> Preprocessor:
    """`sources` are the config's, with archives unpacked."""
    kind = _configured_kind(config)
    if kind is None:
        kinds = {
            _detected_kind(source, listing.files()): source
            for source, listing in zip(sources, listings, strict=True)
            if not source.examples
        }
        if len(kinds) > 1:
            clash = " and ".join(f"{source} holds {name} data" for name, source in kinds.items())
            raise ConfigError(f"{clash}. A dataset holds one kind, so remove one of them.")
        kind = next(iter(kinds), "arrays")
    return preprocessor_of(kind, config.preprocess)


def recorded_settings(settings: PreprocessSettings, kind: str) -> dict[str, Any]:
    """All that shapes a dataset of this kind. Paths are not part of it, so a corpus can move."""
    left_out = {
        "kind",
        "max_rejected",
        "max_seconds_per_file",
        "source",
        *(other for other in _SOURCE_KEYS if other != kind),
    }
    paths = {"path", "images", "labels", "landmarks", "examples"}
    sources = [source.model_dump(mode="json", exclude=paths, exclude_defaults=True) for source in settings.source]
    recorded = settings.model_dump(mode="json", exclude=left_out, context=PORTABLE)
    return recorded | {"source": sources[0] if len(sources) == 1 else {str(n): s for n, s in enumerate(sources)}}


def _configured_kind(config: Config) -> str | None:
    settings = config.preprocess
    signs: dict[str, str] = {settings.kind: "preprocess.kind"} if settings.kind else {}
    for kind, keys in _SOURCE_KEYS.items():
        used = [*settings.changed(kind), *(f"source.{key}" for each in settings.source for key in each.changed(*keys))]
        if used:
            signs.setdefault(kind, f"preprocess.{used[0]}")
    for layout in filter(None, (source.layout for source in settings.source)):
        owners = [kind for kind, names in _LAYOUTS.items() if layout.lower() in names]
        if not owners:
            known = dict.fromkeys(name for names in _LAYOUTS.values() for name in names)
            raise ConfigError(f"`preprocess.source.layout` is {layout!r}; use one of: {', '.join(known)}")
        if len(owners) == 1:
            signs.setdefault(owners[0], "preprocess.source.layout")
    if config.pipeline.window:
        signs.setdefault("series", "pipeline.window")
    if len(signs) > 1:
        clash = " and ".join(f"`{key}` is for {kind} data" for kind, key in signs.items())
        raise ConfigError(f"{clash}. A dataset holds one kind, so remove one of them.")
    return next(iter(signs), None)


def _detected_kind(source: SourceSettings, files: list[Path]) -> str:
    root = source.root
    audio = next((path for path in files if is_audio(path)), None)
    # Speech corpora often keep features or embeddings in .npy files.
    volume = next((path for path in files if _is_volume(path) and not (audio and path.suffix == ".npy")), None)
    if audio and volume:
        raise ConfigError(
            f"{root} holds both audio ({audio.name}) and volumes ({volume.name}). "
            "Choose with `preprocess.kind: speech` or `volume`."
        )
    if not volume and (audio or speech_layouts.names_audio(source, files)):
        return "speech"
    if root.is_file() and not volume and series_files.has_rows_of_numbers(root):
        return "series"
    if volume or any(map(is_dicom, files)) or (root.is_file() and volume_layouts.names_volumes(root)):
        return "volume"
    if any(map(series_files.is_table, files)):
        return "series"
    raise DataError(
        f"{root} holds no corpus. It has {describe_files(files)}. Looked for: {speech_layouts.WHAT_IS_READ}; "
        f"{volume_layouts.WHAT_IS_READ}; and {series_files.WHAT_IS_READ}. For other data, write a source of your own."
    )


def _is_volume(path: Path) -> bool:
    return is_volume(path) and not series_files.is_flat_array(path)
