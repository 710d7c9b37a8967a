"""One example of a source, as it is listed."""

import hashlib
import json
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from feedline.preprocess.sources.fields import FieldValues, fields_to_json

# One object for all examples without fields, since a corpus may have millions.
NO_FIELDS: FieldValues = {}
_ENCODER = json.JSONEncoder(sort_keys=True)


@dataclass(frozen=True, slots=True)
class Source:
    """One example before it is read. A kind that needs more than a path subclasses it."""

    id: str
    path: str
    labels: dict[str, str] = field(default_factory=dict)
    """Text that is known without reading the file, and goes into the shard: the transcript, the speaker."""
    size: int = 0
    modified: int = 0
    split: str | None = None
    """The corpus's own split, if it has them."""
    content: str = field(default="", kw_only=True)
    """A digest that the stamp takes instead of `size` and `modified`, where those do not tell all."""
    fields: FieldValues = field(default_factory=lambda: NO_FIELDS, kw_only=True, compare=False)
    """Small values, such as the class. They go into the index alone, and so are no part of the stamp."""
    source_number: int = field(default=0, kw_only=True, compare=False)
    """Which entry of `preprocess.source` it comes from."""

    @property
    def stamp(self) -> str:
        """A digest that changes whenever the stored example would. A shard is reused while its stamps match."""
        if self.content:
            return digest([self.id, self.labels, self.content])
        return digest([self.id, self.labels, self.size, self.modified])

    @property
    def unit(self) -> Hashable:
        """Sources of one unit, such as the segments of a recording, are read once for all. `size` is the unit's."""
        return self.id

    @property
    def shares_its_file(self) -> bool:
        """Whether its file holds other units too, so that a message must name more than `path`."""
        return False

    def files(self) -> list[Path]:
        """Every file that reading the example opens."""
        return [Path(self.path)]

    def with_copies(self, copies: Mapping[Path, Path]) -> Self:
        """The same example, read from copies of its files."""
        return replace(self, path=str(copies.get(Path(self.path), self.path)))

    def with_labels(self, **labels: str) -> Self:
        return replace(self, labels=self.labels | labels)

    def with_fields(self, fields: FieldValues) -> Self:
        return replace(self, fields={**self.fields, **fields}) if fields else self

    def fields_digest(self) -> str:
        """Empty if there are none."""
        return digest(fields_to_json(self.fields)) if self.fields else ""

    def earlier_forms(self) -> Iterator[Self]:
        """The same example under the other stamps that an earlier release may have given it."""
        return iter(())


def digest(value: Any) -> str:
    """Sixteen hex digits for any value that JSON can hold. Datasets store them, so they must never change."""
    return hashlib.sha256(_ENCODER.encode(value).encode()).hexdigest()[:16]
