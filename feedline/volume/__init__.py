"""Medical volumes. `to_source` is public, to map predictions back to the files that they came from."""

from typing import TYPE_CHECKING

from feedline.utils.lazy import lazy_attributes

if TYPE_CHECKING:
    from feedline.volume.points import SourcePoints, to_source

__all__ = ["SourcePoints", "to_source"]
__getattr__ = lazy_attributes(__name__, {"SourcePoints": "points", "to_source": "points"})
