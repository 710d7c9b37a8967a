"""Finds the kind of data that a config is for, and the settings that a manifest records for that kind."""

from collections.abc import Iterator, Sequence
from typing import Any

from feedline.config.compose import added_keys
from feedline.config.schema import Config, PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.config.values import PORTABLE
from feedline.errors import ConfigError, DataError
from feedline.kind import Kind, all_kinds
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.packs import refuse_if_remote
from feedline.preprocess.sources.walk import Listing, describe_files

_ONE_KIND = "A dataset holds one kind, so remove one of them."


def preprocessor_of(kind: str, settings: PreprocessSettings) -> Preprocessor:
    preprocessor = all_kinds()[kind].preprocessor(settings)
    preprocessor.kind_by_suffix = {suffix: each.name for each in all_kinds().values() for suffix in each.suffixes}
    return preprocessor


def preprocessor_for(config: Config, sources: Sequence[SourceSettings], listings: Sequence[Listing]) -> Preprocessor:
    """`sources` are the config's, with archives unpacked."""
    if kind := _configured_kind(config, listings):
        return preprocessor_of(kind, config.preprocess)
    kinds = {
        _detected_kind(source, listing.files()): source
        for source, listing in zip(sources, listings, strict=True)
        if not source.examples
    }
    if len(kinds) > 1:
        clash = " and ".join(f"{source} holds {name} data" for name, source in kinds.items())
        raise ConfigError(f"{clash}. {_ONE_KIND}")
    return preprocessor_of(next(iter(kinds), "arrays"), config.preprocess)


def recorded_settings(settings: PreprocessSettings, kind: str) -> dict[str, Any]:
    """All that shapes a dataset of this kind. Paths are not part of it, so a corpus can move."""
    others = (
        key for other in all_kinds().values() if other.name != kind for key in added_keys(other.preprocess_settings)
    )
    left_out = {"kind", "max_rejected", "max_seconds_per_file", "source", *others}
    paths = {"path", "images", "labels", "landmarks", "examples"}
    sources = [source.model_dump(mode="json", exclude=paths, exclude_defaults=True) for source in settings.source]
    recorded = settings.model_dump(mode="json", exclude=left_out, context=PORTABLE)
    if settings.splits and not settings.splits.stratify:  # Datasets from before that key must compare equal.
        del recorded["splits"]["stratify"]
    return recorded | {"source": sources[0] if len(sources) == 1 else {str(n): s for n, s in enumerate(sources)}}


def _configured_kind(config: Config, listings: Sequence[Listing]) -> str | None:
    settings = config.preprocess
    keys = {settings.kind: "preprocess.kind"} if settings.kind else {}
    kinds_by_key: dict[str, list[Kind]] = {}
    for kind in all_kinds().values():
        for key in _identifying_keys(kind, config):
            kinds_by_key.setdefault(key, []).append(kind)
    for key, kinds in kinds_by_key.items():
        if len(kinds) == 1:
            keys.setdefault(kinds[0].name, key)
    for layout in filter(None, (source.layout for source in settings.source)):
        owners = [kind.name for kind in all_kinds().values() if layout.lower() in kind.layouts]
        if not owners:
            known = dict.fromkeys(name for kind in all_kinds().values() for name in kind.layouts)
            raise ConfigError(f"`preprocess.source.layout` is {layout!r}; use one of: {', '.join(known)}")
        if len(owners) == 1:
            keys.setdefault(owners[0], "preprocess.source.layout")
    for key, kinds in kinds_by_key.items():
        if not any(kind.name in keys for kind in kinds):  # Several kinds have the key, so the files decide.
            of_files = [(listing.source, listing.files()) for listing in listings if not listing.source.examples]
            fitting = [kind for kind in kinds if any(kind.find_data_file(files) for _, files in of_files)]
            fitting = fitting or [kind for kind in kinds if any(kind.recognizes(*each) for each in of_files)][:1]
            # The last is the volumes, whose DICOM files need have no suffix.
            keys[(fitting or kinds)[-1].name] = key
    if len(keys) > 1:
        clash = " and ".join(f"`{key}` is for {kind} data" for kind, key in keys.items())
        raise ConfigError(f"{clash}. {_ONE_KIND}")
    return next(iter(keys), None)


def _identifying_keys(kind: Kind, config: Config) -> Iterator[str]:
    """Those of the kind's that the config uses."""
    yield from (f"preprocess.{key}" for key in config.preprocess.changed(*added_keys(kind.preprocess_settings)))
    for dotted in kind.identifying_keys:
        section, _, key = dotted.rpartition(".")
        if any(
            each.changed(key) for each in ([config.pipeline] if section == "pipeline" else config.preprocess.source)
        ):
            yield dotted


def _detected_kind(source: SourceSettings, files: FileList) -> str:
    kinds = all_kinds().values()
    found = {kind.name: path for kind in kinds if (path := kind.find_data_file(files))}
    if len(found) > 1:
        clash = " and ".join(f"{name} data ({path.name})" for name, path in found.items())
        raise ConfigError(f"{source.root} holds both {clash}. Choose with `preprocess.kind: {'` or `'.join(found)}`.")
    for name in found or (kind.name for kind in kinds if kind.recognizes(source, files)):
        return name
    refuse_if_remote(files)
    readable = "; ".join(filter(None, (kind.readable_files for kind in kinds)))
    raise DataError(
        f"{source.root} holds no corpus. It has {describe_files(files)}. Looked for: {readable}. "
        "For other data, write a source of your own."
    )
