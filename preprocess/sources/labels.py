"""The labels and fields that a source's settings give to its examples, whatever their kind."""

import re
from collections.abc import Container
from dataclasses import replace

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import GROUP_FIELDS, check_field_name
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable


def compile_id_pattern(pattern: str, reserved: Container[str]) -> re.Pattern[str]:
    """Each `{field}` takes part of one name, `*` skips anything, and the rest stands for itself."""
    parts = re.split(r"(\{[^{}]*\}|\*+)", pattern)
    names = [part[1:-1] for part in parts[1::2] if part.startswith("{")]
    if not names or len(set(names)) < len(names):
        raise ConfigError(
            f"`preprocess.source.id_pattern` is {pattern!r}: it must hold names in braces, each at most once, "
            "with * for any other part, as in '{word}_{speaker}_*'"
        )
    for name in names:
        try:
            check_field_name(name, reserved)
        except ValueError as error:
            raise ConfigError(f"`preprocess.source.id_pattern` is {pattern!r}: {{{name}}} {error}") from None
    parts[0::2] = map(re.escape, parts[0::2])
    parts[1::2] = (f"(?P<{part[1:-1]}>[^/]+?)" if part.startswith("{") else ".*" for part in parts[1::2])
    return re.compile("".join(parts), re.DOTALL)


def add_labels(
    found: Discovery, source: SourceSettings, id_pattern: re.Pattern[str] | None, label_names: Container[str]
) -> None:
    """Apply `id_pattern`, which reads ids such as `7_jackson_3`, and then `text_map`.

    The names in `label_names` become labels, and the others fields.
    """
    if not id_pattern and not source.text_map:
        return
    for example in found.take_sources():
        if id_pattern:
            match = id_pattern.fullmatch(example.id)
            labels = {name: tidy(value) for name, value in match.groupdict().items()} if match else {}
            if not labels or not all(labels.values()):
                reason = f"its id {example.id!r} does not fit `id_pattern`; rename it or change the pattern"
                found.reject_example(example, reason)
                continue
            fields = {name: labels.pop(name) for name in list(labels) if name not in label_names}
            if replaced := example.fields.keys() & labels:
                example = replace(example, fields={k: v for k, v in example.fields.items() if k not in replaced})
            example = example.with_labels(**labels).with_fields(fields)
        if text := tidy(source.text_map.get(example.labels.get("text", ""), "")):
            example = example.with_labels(text=text)
        found.sources.append(example)


def with_name_and_split(examples: SourceTable, source: SourceSettings) -> SourceTable:
    """Apply the source's `name`, which keeps its ids and speakers apart from those of others, and its `split`."""
    if source.name:
        examples = SourceTable(_with_name(example, source.name) for example in examples)
    return examples.all_in_split(source.split) if source.split else examples


def _with_name(example: Source, name: str) -> Source:
    groups = {key: f"{name}/{value}" for key, value in example.labels.items() if key in GROUP_FIELDS}
    example = replace(example, id=f"{name}/{example.id}", labels=example.labels | groups)
    named = (key for key in GROUP_FIELDS if isinstance(example.fields.get(key), str) and example.fields[key])
    return example.with_fields({key: f"{name}/{example.fields[key]}" for key in named})


def tidy(text: str) -> str:
    """Single spaces between words. Nothing else in a label is changed."""
    return " ".join(text.split())
