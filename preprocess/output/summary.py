"""What a job did."""

from dataclasses import dataclass
from typing import Any

from feedline.preprocess.preprocessor import CHECK, LOSS, Rejection
from feedline.store.manifest import REJECTED, Manifest
from feedline.utils.formatting import byte_size, counted, duration
from feedline.utils.url import Location

_REJECTIONS_SHOWN = 5


@dataclass(frozen=True)
class Summary:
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
            "seconds": self.seconds,
            "stages": self.stages,
            "changes": self.changes,
        }

    def warnings(self) -> list[str]:
        losses = [
            f"{self.folder}: {note} ({count:,})"
            for note, count in self.manifest.notes.items()
            if note.startswith((LOSS, CHECK))
        ]
        return [list_rejected(self.folder, self.rejected), *losses] if self.rejected else losses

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
        ]
        if self.superseded_bytes:
            lines.append(f"  {byte_size(self.superseded_bytes)} of superseded files; --prune deletes them")
        if self.rejected:
            lines.append(list_rejected(self.folder, self.rejected))
        return "\n".join(lines)


def list_rejected(folder: Location, rejected: list[Rejection]) -> str:
    lines = [f"{len(rejected):,} rejected, listed in {folder / REJECTED}:"]
    lines += [f"  {path}: {reason}" for path, reason in rejected[:_REJECTIONS_SHOWN]]
    if len(rejected) > _REJECTIONS_SHOWN:
        lines.append(f"  and {len(rejected) - _REJECTIONS_SHOWN:,} more")
    return "\n".join(lines)
