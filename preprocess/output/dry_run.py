"""What `feedline preprocess --dry-run` reports: how the sources are read, before any file is converted."""

import json
import os
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import DataError, FeedlineError
from feedline.preprocess.output.summary import advise_on_limit, first_rejections
from feedline.preprocess.sources.gather import Gathered
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.store.fields import FieldValue
from feedline.utils.formatting import counted, join_lines

_EXAMPLES_SHOWN = 3
_MAX_EXAMPLES_SHOWN = 6
_PATHS_SHOWN = 5
_CHARACTERS_SHOWN = 200


class DryRun(NamedTuple):
    settings: list[SourceSettings]
    gathered: Gathered
    examples: SourceTable
    """With the splits that they would get."""
    refusal: FeedlineError | None
    """What a real run would raise, as far as that is known without converting."""

    def to_dict(self) -> dict[str, Any]:
        found = self.gathered.found
        numbers = np.fromiter((example.source_number for example in self.examples), int)
        by_source = [self.examples.take(np.flatnonzero(numbers == number)) for number in range(len(self.settings))]
        sources = [
            {
                "source": str(source),
                "layout": layout,
                "examples": len(by_source[number]),
                "splits": _count_splits(by_source[number]),
                "shown": list(map(self._describe, _sample(by_source[number]))),
            }
            for number, (source, layout) in enumerate(zip(self.settings, self.gathered.layouts, strict=True))
        ]
        return {
            "kind": self.gathered.preprocessor.kind,
            "examples": len(self.examples),
            "splits": _count_splits(self.examples),
            "sources": sources,
            "rejected": len(found.rejected),
            "rejections": [entry._asdict() for entry in sorted(found.rejected)],
            "notes": dict(sorted(found.notes.items())),
            "unread": [group.model_dump() for group in self.gathered.unread],
            "refusal": self.refusal and str(self.refusal),
        }

    def __str__(self) -> str:
        facts = self.to_dict()
        lines = []
        for source in facts["sources"]:
            layout = f", layout {source['layout']}" if source["layout"] else ""
            lines += [f"{source['source']}: {facts['kind']}{layout}", f"  {_counts(source)}"]
            for example in source["shown"]:
                shown = {key: value for key, value in example.items() if value not in ([], {})}
                lines.append(f"  {shown.pop('id')} ({shown.pop('split')})")
                shown |= {f"field {name}": value for name, value in shown.pop("fields", {}).items()}
                lines += (line for key, value in shown.items() for line in _as_lines(key, value))
        if len(facts["sources"]) > 1:
            lines.append(f"in all, {_counts(facts)}")
        lines += [f"{note}: {count:,}" for note, count in facts["notes"].items()]
        lines += map(str, self.gathered.unread)
        if rejected := sorted(self.gathered.found.rejected):
            lines += [f"{len(rejected):,} rejected so far:", *first_rejections(rejected)]
        return join_lines([*lines, "Nothing was converted or written. A damaged file shows only when it is converted."])

    def _describe(self, example: Source) -> dict[str, Any]:
        details = self.gathered.preprocessor.describe(example)
        named = {item for value in details.values() for item in _as_list(value) if isinstance(item, str)}
        is_own_code = self.settings[example.source_number].examples
        files = [] if is_own_code else [path for path in map(str, example.files()) if path not in named]
        return {
            "id": example.id,
            "split": example.split or TRAIN,
            **{key: self._as_given(value) for key, value in {"files": files, **details}.items()},
            **{key: value for key, value in example.labels.items() if value and key not in ("id", "split", "files")},
            "fields": {name: _plain(value) for name, value in example.fields.items()},
        }

    def _as_given(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._as_given, value))
        return self.gathered.mirror.as_given(value) if isinstance(value, str) else value


def refusal_for(accepted: int, rejected: int, limit: float) -> DataError | None:
    """Converting can only reject more, so a run that is over the limit now would not be published."""
    if not accepted:
        return DataError("no example can be used, so nothing would be published.")
    fraction = rejected / (accepted + rejected)
    if fraction <= limit:
        return None
    return DataError(
        f"{fraction:.1%} of the examples are rejected already, more than `max_rejected` ({limit * 100:g}%), so the "
        f"dataset would not be published. {advise_on_limit(fraction)}"
    )


def _count_splits(examples: SourceTable) -> dict[str, int]:
    counts = Counter(examples.split_names[number] or TRAIN for number in examples.split_numbers().data)
    return dict(sorted(counts.items(), key=lambda item: (item[0] != TRAIN, item[0])))


def _sample(examples: SourceTable) -> list[Source]:
    """The first of each split, and then the last and the middle one, since a corpus may change along the way."""
    rows = np.unique(examples.split_numbers(), return_index=True)[1].tolist()
    for row in (len(examples) - 1, len(examples) // 2) if examples else ():
        if len(rows) < _EXAMPLES_SHOWN and row not in rows:
            rows.append(row)
    return [examples[row] for row in sorted(rows)[:_MAX_EXAMPLES_SHOWN]]


def _counts(facts: dict[str, Any]) -> str:
    splits = ", ".join(f"{split} {count:,}" for split, count in facts["splits"].items())
    return counted(facts["examples"], "example") + (f": {splits}" if splits else "")


def _plain(value: FieldValue | None) -> Any:
    """As strict JSON can hold it, with null for a number that is not finite."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda name: None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_lines(key: str, value: Any) -> list[str]:
    """Paths get a line each, and stay whole."""
    items = [item if isinstance(item, str) else json.dumps(item) for item in _as_list(value)]
    if all(map(_is_path, items)):
        texts = items[:_PATHS_SHOWN] + [f"and {len(items) - _PATHS_SHOWN:,} more"] * (len(items) > _PATHS_SHOWN)
    else:
        text = ", ".join(items)
        texts = [text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."]
    label = f"    {key + ':':<9} "
    return [(" " * len(label) if number else label) + text for number, text in enumerate(texts)]


def _is_path(text: str) -> bool:
    return os.path.isabs(text) or "://" in text
