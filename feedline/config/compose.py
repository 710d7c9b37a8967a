"""Puts the whole schema together from the common keys and those of each kind of data.

After changing a key, run scripts/dev/write_config_reference.py.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal, cast

from pydantic import Field, create_model

from feedline.config.pipeline import AugmentStep, PipelineSettings
from feedline.config.schema import Config, PreprocessSettings
from feedline.config.values import Section
from feedline.errors import ConfigError
from feedline.kind import Kind, all_kinds


def config_schema() -> type[Config]:
    return _compose(*all_kinds().values())


def added_keys(section: Any) -> list[str]:
    """Those that a kind's subclass adds to a common section."""
    return [key for key in section.model_fields if key not in section.__mro__[1].model_fields] if section else []


def kinds_with(key: str) -> list[str]:
    """The kinds of data that a `pipeline` key or an augmentation step is for; none if it is for all."""
    return [
        kind.name
        for kind in all_kinds().values()
        if key in (*kind.pipeline_options, *added_keys(kind.pipeline_settings), *added_keys(kind.augment_step))
    ]


def refuse_other_kinds(settings: PipelineSettings, kind: str, folder: object) -> None:
    """A key that this kind of data would ignore is a mistake."""
    used = [
        *settings.changed(*type(settings).model_fields),
        *(f"batch.{key}" for key in settings.batch.changed("seconds")),
        *(step.name for step in settings.augment),
        f"normalize: {settings.normalize}",
        f"dtype: {settings.dtype}",
    ]
    for key in used:
        owners = kinds_with(key)
        if owners and kind not in owners:
            raise ConfigError(
                f"{folder} holds {kind} data, and `{key}` is for {' or '.join(owners)} data. Remove it from `pipeline`."
            )


@functools.cache
def _compose(*kinds: Kind) -> type[Config]:
    step = _joined(AugmentStep, (kind.augment_step for kind in kinds))
    names = Literal[tuple(kind.name for kind in kinds)]  # type: ignore[valid-type]
    preprocess = _joined(PreprocessSettings, (kind.preprocess_settings for kind in kinds), kind=names | None)
    pipeline = _joined(PipelineSettings, (kind.pipeline_settings for kind in kinds), augment=list[step])  # type: ignore[valid-type]
    return cast(type[Config], _joined(Config, (), preprocess=preprocess, pipeline=pipeline))


def _joined(common: type[Section], subclasses: Iterable[type[Section] | None], **types: Any) -> Any:
    """A section with the keys of all these, and new types for some of the common keys."""
    fields: dict[str, Any] = {}
    for key, annotation in types.items():
        field = common.model_fields[key]
        is_section = field.default_factory is not None
        fields[key] = (
            annotation,
            Field(default_factory=annotation, description=field.description) if is_section else field,
        )
    bases = [*filter(None, subclasses)][::-1]  # pydantic lists the keys of the last base first.
    return create_model(common.__name__, __base__=(*bases, common), **fields)
