"""Whether a published dataset still matches its config and source."""

from collections.abc import Iterator
from typing import Any

from feedline.config.schema import Config, PreprocessSettings
from feedline.errors import FeedlineError
from feedline.preprocess.sources.detection import preprocessor_of, recorded_settings
from feedline.preprocess.sources.gather import current_digest
from feedline.store.manifest import Manifest, read_manifest


def staleness(config: Config) -> str | None:
    """Why the dataset is stale, or None."""
    manifest = read_manifest(config.dataset)
    settings = config.preprocess
    if not settings.source:
        return None
    if changes := changed_settings(manifest, settings):
        return "; ".join(changes)
    try:
        if current_digest(config, preprocessor_of(manifest.kind, settings)) == manifest.source_digest:
            return None
    except FeedlineError:  # Training machines often hold the shards without the corpus.
        return None
    cause = f"files under {' or '.join(map(str, settings.source))} were added, changed or removed"
    return f"{cause}, or the code of a transform changed" if settings.transforms else cause


def changed_settings(manifest: Manifest, settings: PreprocessSettings) -> list[str]:
    wanted = recorded_settings(settings, manifest.kind)
    defaults = recorded_settings(type(settings)(), manifest.kind)
    return list(_changes(manifest.settings, wanted, defaults, "preprocess"))


def _changes(stored: Any, wanted: Any, default: Any, key: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        # A key that the dataset's release did not know counts as its default.
        defaults = default if isinstance(default, dict) else {}
        for name in stored | wanted:
            own = defaults.get(name)
            yield from _changes(stored.get(name, own), wanted.get(name), own, f"{key}.{name}")
    # Released manifests have `args: {}` where later ones have no `args`.
    elif stored != wanted and [stored, wanted] not in ([{}, None], [None, {}]):
        yield f"`{key}` was {stored!r:.60} and is now {wanted!r:.60}"
