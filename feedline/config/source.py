"""`preprocess.source`: where examples come from."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from feedline.config.code import Call, Code
from feedline.config.values import Name, Section, SourcePath


class Columns(Section):
    """What a speech manifest calls each of its columns, where the name is not a usual one."""

    audio: str | None = None
    text: str | None = None
    speaker: str | None = None
    id: str | None = None
    split: str | None = None
    start: str | None = None
    end: str | None = None
    duration: str | None = None


class SourceSettings(Call):
    path: SourcePath | None = None
    images: SourcePath | None = None
    examples: Code | None = None
    labels: SourcePath | None = None
    landmarks: SourcePath | None = None
    landmark_space: Literal["voxel", "ras", "lps"] | None = None
    layout: str | None = None
    name: Name | None = None
    split: Name | None = None
    columns: Columns = Columns()
    id_pattern: str | None = None
    text_map: dict[str, str] = Field(default_factory=dict)

    @property
    def root(self) -> Path:
        return cast(Path, self.path or self.images)

    def __str__(self) -> str:
        return f"`{self.examples.name}`" if self.examples else str(self.root)

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_value(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        return {"path" if isinstance(given, str | os.PathLike) else "examples": given}

    @model_validator(mode="after")
    def _check_root(self) -> Self:
        given = [key for key in ("path", "images", "examples") if getattr(self, key)]
        if len(given) > 1:
            first = "`path` (or --source)" if self.path else "`images`"
            raise ValueError(f"{first} and `{given[1]}` both say where the examples are; keep one")
        if not given:
            raise ValueError("`path` is required; add it, or for volumes `images`, or for your own code `examples`")
        if self.args and not self.examples:
            raise ValueError("`args` go to the function in `examples`; name one, or remove them")
        if self.examples and (for_files := self.changed("layout", "columns", "labels", "landmarks")):
            raise ValueError(f"`{for_files[0]}` is for files, not for `examples`; remove it")
        return self


def _as_list(given: Any) -> Any:
    """A list is several sources, unless what it holds are examples."""
    if not isinstance(given, list | tuple) or any(map(_is_example, given[:1])):
        return [given]
    return given


def _is_example(item: Any) -> bool:
    if not isinstance(item, dict) or "examples" in item:
        return False
    return any(
        hasattr(value, "__array__")
        or (key not in SourceSettings.model_fields and isinstance(value, list | int | float))
        for key, value in item.items()
    )


Sources = Annotated[list[SourceSettings], BeforeValidator(_as_list)]
