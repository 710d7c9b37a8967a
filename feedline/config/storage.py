"""The `storage` section: how data behind a URL is reached."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from feedline.config.values import ByteSize, LocalPath, Section


def _usual_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline")


class StorageSettings(Section):
    cache: LocalPath = Field(default_factory=_usual_cache)
    cache_size: Annotated[ByteSize, Field(ge=1000)] = 50_000_000_000
    retry_seconds: Annotated[float, Field(ge=0)] = 600
