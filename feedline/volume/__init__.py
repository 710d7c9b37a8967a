"""Medical volumes. What is public brings predictions back to the files that the volumes came from."""

from typing import TYPE_CHECKING

from feedline.utils.lazy import lazy_attributes

if TYPE_CHECKING:
    from feedline.volume.points import SourcePoints, to_source
    from feedline.volume.saving import save
    from feedline.volume.stitching import stitch

__all__ = ["SourcePoints", "save", "stitch", "to_source"]
__getattr__ = lazy_attributes(
    __name__, {"SourcePoints": "points", "save": "saving", "stitch": "stitching", "to_source": "points"}
)
