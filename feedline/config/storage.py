"""The `storage` section: how stored data is reached and checked."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from feedline.config.values import ByteSize, LocalPath, Section, setting


def _usual_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline")


class StorageSettings(Section):
    cache: LocalPath = setting(
        _usual_cache, "A folder on a local disk.", unset="`feedline` under `XDG_CACHE_HOME` or `~/.cache`"
    )
    cache_size: Annotated[ByteSize, Field(ge=1000)] = setting(
        50_000_000_000, "The most that cached shards and indexes take."
    )
    retry_seconds: Annotated[float, Field(ge=0)] = setting(600, "How long a server may fail before that is an error.")
    checksums: bool = setting(True, "Check stored bytes against their checksums when they are first read.")
