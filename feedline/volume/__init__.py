"""Medical volumes. `to_source` is public, to map predictions back to the files that they came from."""

from feedline.volume.points import SourcePoints, to_source

__all__ = ["SourcePoints", "to_source"]
