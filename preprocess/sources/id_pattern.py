"""Labels that a corpus keeps in its file names, as in `7_jackson_3.wav`."""

import re
from dataclasses import replace

from feedline.errors import ConfigError
from feedline.preprocess.preprocessor import Discovery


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


def label_from_ids(found: Discovery, pattern: re.Pattern[str]) -> None:
    sources = found.sources
    found.sources = []
    for source in sources:
        match = pattern.fullmatch(source.id)
        labels = {name: " ".join(value.split()) for name, value in match.groupdict().items()} if match else {}
        if labels and all(labels.values()):
            found.sources.append(replace(source, labels=source.labels | labels))
        else:
            found.reject(
                source.path, f"its id {source.id!r} does not fit `id_pattern`; rename it or change the pattern"
            )
