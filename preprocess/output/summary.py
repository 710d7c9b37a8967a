"""What a job did, and whether it rejected too much to publish."""

import math
from collections import Counter
from typing import Any, NamedTuple

from feedline.errors import DataError
from feedline.preprocess.sources.discovery import CHECK, LOSS, Rejection
from feedline.store.manifest import REJECTED, Manifest, UnreadGroup
from feedline.utils.formatting import byte_size, counted, duration, join_lines
from feedline.utils.url import Location

_REJECTIONS_SHOWN = 5


class Summary(NamedTuple):
    folder: Location
    manifest: Manifest
    rejected: list[Rejection]
    converted: int
    seconds: float
    stages: dict[str, float]
    """Seconds, summed over the workers."""
    superseded_bytes: int
    changes: list[str]
    """Of the settings, since the dataset was last published."""
    advice: str | None = None

    def to_dict(self) -> dict[str, Any]:
        examples = sum(self.manifest.splits.values())
        return {
            "dataset": str(self.folder),
            "examples": examples,
            "splits": self.manifest.splits,
            "converted": self.converted,
            "reused": examples - self.converted,
            "rejected": len(self.rejected),
            "shards": len(self.manifest.shards),
            "bytes": sum(shard.bytes for shard in self.manifest.shards),
            "superseded_bytes": self.superseded_bytes,
            "notes": self.manifest.notes,
            "unread": [group.model_dump() for group in self.manifest.unread],
            "seconds": self.seconds,
            "stages": dict(self.stages),
            "changes": self.changes,
            "advice": self.advice,
        }

    def warnings(self) -> list[str]:
        warnings = [list_rejected(self.folder, self.rejected)] if self.rejected else []
        for note, count in self.manifest.notes.items():
            if note.startswith((LOSS, CHECK)):
                warnings.append(f"{self.folder}: {note} ({count:,})")
        return warnings + [f"{self.folder}: {group}" for group in self.manifest.unread if group.warn]

    def __str__(self) -> str:
        facts = self.to_dict()
        lines = [
            f"{self.folder}: {counted(facts['examples'], 'example')} in {counted(facts['shards'], 'shard')}, "
            f"{byte_size(facts['bytes'])} of {self.manifest.format}",
            "  " + ", ".join(f"{split} {count:,}" for split, count in self.manifest.splits.items()),
            f"  {self.converted:,} converted and {facts['reused']:,} already done, in {duration(self.seconds)}",
            "  " + ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in self.stages.items()),
            *(f"  {change}" for change in self.changes),
            *(f"  {note}: {count:,}" for note, count in self.manifest.notes.items()),
            *(f"  {group}" for group in self.manifest.unread),
        ]
        if self.advice:
            lines.append(f"  {self.advice}")
        if self.superseded_bytes:
            lines.append(f"  {byte_size(self.superseded_bytes)} of superseded files; --prune deletes them")
        if self.rejected:
            lines.append(list_rejected(self.folder, self.rejected))
        return join_lines(lines)


def check_rejected(
    folder: Location,
    rejected: list[Rejection],
    accepted: int,
    notes: Counter[str],
    unread: list[UnreadGroup],
    limit: float,
) -> None:
    """Raise a DataError if no example was accepted, or if the fraction rejected is above the limit."""
    listing = list_rejected(folder, rejected)
    likely_causes = [str(group) for group in unread if group.warn]
    if not accepted:
        lines = ["no example could be used, so nothing was published."]
        lines += [f"{note}: {count:,}" for note, count in notes.items()] + likely_causes
        raise DataError(join_lines([*lines, listing] if rejected else lines))
    fraction = len(rejected) / (accepted + len(rejected))
    if fraction > limit:
        cause = (
            f"{fraction:.1%} of the examples were rejected, more than `max_rejected` ({limit * 100:g}%), so the "
            "dataset was not published."
        )
        kept = f"The {accepted:,} good examples are in shards and will not be converted again."
        raise DataError(join_lines([cause, listing, *likely_causes, f"{advise_on_limit(fraction)} {kept}"]))


def advise_on_limit(fraction: float) -> str:
    setting = f"--set preprocess.max_rejected={math.ceil(fraction * 100)}%"
    return f"Fix the files, or accept the loss with {setting} (or that key in the config)."


def list_rejected(folder: Location, rejected: list[Rejection]) -> str:
    return join_lines([f"{len(rejected):,} rejected, listed in {folder / REJECTED}:", *first_rejections(rejected)])


def first_rejections(rejected: list[Rejection]) -> list[str]:
    lines = [f"  {path}: {reason}" for path, reason in rejected[:_REJECTIONS_SHOWN]]
    if len(rejected) > _REJECTIONS_SHOWN:
        lines.append(f"  and {len(rejected) - _REJECTIONS_SHOWN:,} more")
    return lines
