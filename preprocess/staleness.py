"""Whether a published dataset still matches its config and source."""

from collections.abc import Iterator
from typing import Any

from feedline.config.schema import Config
from feedline.errors import FeedlineError
from feedline.preprocess.kinds import recipe_for, recorded_settings
from feedline.store.manifest import read_manifest


def staleness(config: Config) -> str | None:
    """Why the dataset is stale, or None."""
    manifest = read_manifest(config.dataset)
    if config.preprocess.source is None:
        return None
    if changes := list(_changes(manifest.settings, recorded_settings(config, manifest.kind), "preprocess")):
        return "; ".join(changes)
    try:
        found = recipe_for(config).discover()
    except FeedlineError:  # Training machines often hold the shards without the corpus.
        return None
    if found.sources and found.digest() != manifest.source_digest:
        return f"files under {config.preprocess.source.root} were added, changed or removed"
    return None


def _changes(stored: Any, wanted: Any, key: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for name in stored | wanted:
            yield from _changes(stored.get(name), wanted.get(name), f"{key}.{name}")
    elif stored != wanted:
        yield f"`{key}` was {stored!r:.60} and is now {wanted!r:.60}"
