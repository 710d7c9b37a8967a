"""`preprocess.source`: where examples come from."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, field_validator, model_validator

from feedline.config.code import Call, Code
from feedline.config.path_pattern import PathPatterns
from feedline.config.values import (
    Name,
    Names,
    Positive,
    Section,
    SourcePath,
    SourcePathOrPatterns,
    SourcePatterns,
    setting,
)

PATTERN_KEYS = ("images", "labels", "target", "landmarks", "audio", "transcripts")


class Columns(Section):
    """What a speech manifest calls each of its columns, where the name is not a usual one."""

    audio: str | None = setting(None, "The audio file, or in Parquet and packed data the sound itself.")
    text: str | None = setting(None, "The transcript.")
    speaker: str | None = setting(None, "The speaker.")
    id: str | None = setting(None, "The example's id.")
    split: str | None = setting(None, "The example's split.")
    start: str | None = setting(None, "Where a segment starts.")
    end: str | None = setting(None, "Where a segment ends.")
    duration: str | None = setting(None, "The length of a segment, or without a start that of the file.")
    channel: str | None = setting(None, "The [channel](corpora.md#channels) of the recording that a row takes.")
    target: str | None = setting(None, "The audio of the [target](corpora.md#targets), a second aligned signal.")


class SourceSettings(Call):
    path: SourcePath | None = setting(
        None,
        "A folder, an archive, a manifest or one file. For speech, also a [glob](corpora.md#packed-data).",
    )
    images: SourcePathOrPatterns | None = setting(
        None,
        "For volumes: [patterns](preprocessing.md#path-patterns) below `path`, one for each channel. "
        "Or instead of `path`, a folder or a list file.",
    )
    examples: Code | None = setting(None, "Instead of `path`: [your own source](code.md).")
    labels: SourcePathOrPatterns | None = setting(
        None, "The label maps of volumes: patterns below `path`, a folder or a list file."
    )
    target: SourcePatterns | None = setting(
        None,
        "[Volumes to predict](volumes.md#targets): for each channel a pattern below `path`, or a table's column. "
        "For speech, the pattern of [a second signal](corpora.md#targets).",
    )
    landmarks: SourcePathOrPatterns | None = setting(
        None, "The landmarks of volumes: a pattern below `path`, a folder or a list file."
    )
    audio: SourcePatterns | None = setting(
        None, "For speech: [patterns](preprocessing.md#path-patterns) of the audio files below `path`."
    )
    transcripts: SourcePatterns | None = setting(
        None, "Patterns below `path`: of a text file for each audio file, or of lists with an id and a text a line."
    )
    landmark_space: Literal["voxel", "ras", "lps"] | None = setting(None, "For landmark files that do not say.")
    layout: str | None = setting(
        None, "One of those for [speech](corpora.md#layouts) or [volumes](volumes.md#sources).", unset="detected"
    )
    name: Name | None = setting(None, "A prefix for this source's ids and speakers.")
    split: Name | None = setting(None, "The split that all of this source goes to.")
    columns: Columns = setting(
        Columns(), "A [manifest's](corpora.md#manifests) names for its columns.", unset="the usual names"
    )
    sample_rate: Positive | None = setting(
        None, "The rate of [packed audio](corpora.md#packed-data) that is bare samples, and does not give its own."
    )
    fields: Names | None = setting(
        None, "Further columns of a table to store as [fields](preprocessing.md#fields), or `all`."
    )
    id_pattern: str | None = setting(
        None, "Takes [fields](preprocessing.md#fields) from each id, as in `{word}/{speaker}_*`; `*` skips anything."
    )
    text_map: dict[str, str] = setting({}, "Replaces whole transcripts: `{7: seven}`. Others stay as they are.")

    @property
    def root(self) -> Path:
        return cast(Path, self.path or self.images)

    def patterns(self, key: str) -> PathPatterns:
        """Those under one of `PATTERN_KEYS`. There are none if the key is unset, or names a folder or a file."""
        value = getattr(self, key)
        return value if isinstance(value, PathPatterns) else PathPatterns()

    def __str__(self) -> str:
        return f"`{self.examples.name}`" if self.examples else str(self.root)

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_value(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        return {"path" if isinstance(given, str | os.PathLike) else "examples": given}

    @field_validator("fields", mode="before")
    @classmethod
    def _allow_no_fields(cls, given: Any) -> Any:
        return None if given in ([], ()) else given

    @model_validator(mode="after")
    def _check_root(self) -> Self:
        given = [key for key in ("path", "images", "examples") if getattr(self, key) and not self.patterns(key)]
        if not (self.path or self.examples) and (with_patterns := list(filter(self.patterns, PATTERN_KEYS))):
            raise ValueError(f"the patterns in `{with_patterns[0]}` need `path`, the folder above them; add it")
        if len(given) > 1:
            first = "`path` (or --source)" if self.path else "`images`"
            raise ValueError(f"{first} and `{given[1]}` both say where the examples are; keep one")
        if not given:
            raise ValueError("`path` is required; add it, or for volumes `images`, or for your own code `examples`")
        if self.args and not self.examples:
            raise ValueError("`args` go to the function in `examples`; name one, or remove them")
        for_files = self.changed("layout", "sample_rate", *PATTERN_KEYS)
        for_files += ["columns"] if self.columns != Columns(target=self.columns.target) else []
        if self.examples and for_files:
            raise ValueError(f"`{for_files[0]}` is for files, not for `examples`; remove it")
        return self


def _as_list(given: Any) -> Any:
    """A list is several sources, unless what it holds are examples."""
    if not isinstance(given, list | tuple) or any(map(_is_example, given[:1])):
        return [given]
    return given


def _first_of(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _is_example(item: Any) -> bool:
    if not isinstance(item, dict) or "examples" in item:
        return False
    return any(
        hasattr(value, "__array__")
        or (key not in SourceSettings.model_fields and isinstance(value, list | int | float))
        # A source's `audio` and `target` hold patterns, and an example's hold numbers.
        or (key in ("audio", "target") and isinstance(_first_of(value), list | int | float))
        for key, value in item.items()
    )


Sources = Annotated[list[SourceSettings], BeforeValidator(_as_list)]
