"""Labels that a source's settings give to its examples, whatever their kind."""

import re
from dataclasses import replace

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError
from feedline.preprocess.sources.discovery import Discovery, Source

_GROUP_LABELS = ("speaker", "subject")


def compile_id_pattern(pattern: str, known: tuple[str, ...]) -> re.Pattern[str]:
    """Each `{field}` takes part of one name, `*` skips anything, and the rest stands for itself."""
    parts = re.split(r"(\{[^{}]*\}|\*+)", pattern)
    fields = [part[1:-1] for part in parts[1::2] if part.startswith("{")]
    if not fields or len(set(fields)) < len(fields) or not set(fields) <= set(known):
        braced = [f"{{{field}}}" for field in known]
        raise ConfigError(
            f"`preprocess.source.id_pattern` is {pattern!r}: it must hold {' or '.join(braced)}, each at most once, "
            f"with * for any other part, as in '{'_'.join(braced)}_*'"
        )
    parts[0::2] = map(re.escape, parts[0::2])
    parts[1::2] = (f"(?P<{part[1:-1]}>[^/]+?)" if part.startswith("{") else ".*" for part in parts[1::2])
    return re.compile("".join(parts), re.DOTALL)


def add_labels(found: Discovery, source: SourceSettings, id_pattern: re.Pattern[str] | None) -> None:
    """Apply `id_pattern`, which reads labels from ids such as `7_jackson_3`, and then `text_map`."""
    for example in found.take_sources():
        if id_pattern:
            match = id_pattern.fullmatch(example.id)
            labels = {name: tidy(value) for name, value in match.groupdict().items()} if match else {}
            if not labels or not all(labels.values()):
                reason = f"its id {example.id!r} does not fit `id_pattern`; rename it or change the pattern"
                found.reject(example.path, reason)
                continue
            example = example.with_labels(**labels)
        if text := tidy(source.text_map.get(example.labels.get("text", ""), "")):
            example = example.with_labels(text=text)
        found.sources.append(example)


def with_name_and_split(example: Source, source: SourceSettings) -> Source:
    """Apply the source's `name`, which keeps its ids and speakers apart from those of others, and its `split`."""
    if source.name:
        groups = {key: f"{source.name}/{value}" for key, value in example.labels.items() if key in _GROUP_LABELS}
        example = replace(example, id=f"{source.name}/{example.id}", labels=example.labels | groups)
    return replace(example, split=source.split) if source.split else example


def tidy(text: str) -> str:
    """Single spaces between words. Nothing else in a label is changed."""
    return " ".join(text.split())
