"""Validates a config, and words each fault with its file, line and remedy."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from feedline.config.compose import config_schema
from feedline.config.document import Document, KeyPath
from feedline.config.schema import Config
from feedline.config.suggestions import advise, dotted, kind_of_config
from feedline.config.values import Section
from feedline.errors import ConfigError
from feedline.utils.formatting import join_lines
from feedline.utils.url_text import hide_secrets

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)

_FAULTS_SHOWN = 20


def read_document(source: ConfigSource, overrides: Sequence[str] = ()) -> Document:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ConfigError(f"a config is the path of a YAML file or a dict, not {type(source).__name__}")
    if isinstance(source, Mapping):
        document = Document.of(source)
    elif os.path.isdir(source):
        raise ConfigError(f"{source} is a folder; give a YAML config, which names the folder as `dataset:`")
    else:
        document = Document.read(Path(source))
    for assignment in overrides:
        document.assign(assignment)
    return document


def load_config(source: ConfigSource | Document, overrides: Sequence[str] = ()) -> Config:
    return validate(config_schema(), source if isinstance(source, Document) else read_document(source, overrides))


def validate(schema: type[SectionT], document: Document) -> SectionT:
    try:
        return schema.model_validate(document.data)
    except ValidationError as error:
        faults = error.errors(include_url=False)
        kind = kind_of_config(document.data)
        messages = [_describe(fault, schema, document, kind) for fault in faults[:_FAULTS_SHOWN]]
        if len(faults) > _FAULTS_SHOWN:
            messages.append(f"and {len(faults) - _FAULTS_SHOWN:,} more")
        raise ConfigError(join_lines(dict.fromkeys(messages))) from None


def _describe(fault: ErrorDetails, schema: type[Section], document: Document, kind: str | None) -> str:
    # Pydantic adds the name of a union's member to the location; no key of ours has brackets or dashes there.
    keys = tuple(key for key in fault["loc"] if not str(key).startswith(("literal[", "function-", "constrained-")))
    keys = _as_written(keys, document.data)
    context = fault.get("ctx", {})
    if fault["type"] == "string_type" and (name := _name_in_braces(fault["input"])):
        return f"{document.place(keys)}: `{dotted(keys)}`: YAML reads {{{name}}} as a mapping; put it in quotes"
    if fault["type"] == "unknown_key":
        keys = (*keys, context["key"])
        advice = advise(keys, context["valid"], schema, kind)
        return f"{document.place(keys)}: unknown key `{dotted(keys)}`. {advice}"
    if fault["type"] == "missing":
        return f"{document.place(keys)}: `{dotted(keys)}` is required; add it"
    if fault["type"] in ("model_type", "dict_type"):
        cause = "write `key: value` pairs here"
    else:
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    given = "" if isinstance(fault["input"], dict | list) else f" is {hide_secrets(str(fault['input']))[:200]!r}"
    return f"{document.place(keys)}: `{dotted(keys) or 'settings'}`{given}: {cause}"


def _name_in_braces(value: Any) -> str | None:
    """The name in an unquoted pattern such as `{id}`."""
    return next(iter(value)) if isinstance(value, dict) and list(value.values()) == [None] else None


def _as_written(keys: KeyPath, data: Any) -> KeyPath:
    """Without the position in a list, where one value was given in place of the list."""
    written: list[str | int] = []
    for key in keys:
        if isinstance(key, int) and not isinstance(data, list | tuple):
            continue
        written.append(key)
        data = data[key] if isinstance(key, int) else data.get(key) if isinstance(data, dict) else None
    return tuple(written)
