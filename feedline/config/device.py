"""The name of a device, in any framework's spelling."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    kind: str
    """`cpu`, `gpu`, or `auto` for a GPU if there is one."""
    number: int | None = None

    @classmethod
    def parse(cls, name: str) -> "Device | None":
        match = re.fullmatch(r"auto|/?(?:device:)?(cpu|gpu|cuda)(?::\s*([0-9]{1,4}))?", name.strip().lower())
        if not match:
            return None
        return cls((match[1] or "auto").replace("cuda", "gpu"), int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return self.kind if self.number is None else f"{self.kind}:{self.number}"
