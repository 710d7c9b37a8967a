"""`manifest.json`: the one file that says which files make up a dataset."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import google_crc32c
from pydantic import BaseModel, Field, ValidationError

from feedline.errors import ConfigError, DataError, SetupError, check_format_version
from feedline.store.atomic import sha256_of
from feedline.utils.descriptors import raise_if_out_of_descriptors
from feedline.utils.formatting import counted
from feedline.utils.url import Location, Url

FORMAT_VERSION = 2
"""The newest that can be read. Version 2 adds compressed volumes, and any other dataset is written as version 1."""
MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
RESTORE_ADVICE = "Copy it again, or run `feedline preprocess` to rebuild it."
_COLUMNS_SHOWN = 20
_CHECKSUM_LINE = re.compile(rb'\n "crc32c": "([0-9a-f]{8})"\n}\Z')


class StoredFile(BaseModel, frozen=True):
    # A bare name: a manifest cannot point outside its folder.
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    bytes: int
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    def fault(self, folder: Location, *, checksum: bool = False) -> str | None:
        """What is wrong with this file in `folder`, if anything."""
        path = folder / self.name
        try:
            if isinstance(path, Path):
                size = path.stat().st_size
            elif entry := path.entry():
                size = entry.size
            else:
                return "is missing"
            if size != self.bytes:
                change = "is truncated" if size < self.bytes else "has grown"
                return f"{change}: it has {size:,} bytes where {self.bytes:,} were written"
            if checksum and (sha256_of(path) if isinstance(path, Path) else path.sha256(size)) != self.sha256:
                return "is damaged: its checksum does not match"
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            raise_if_out_of_descriptors(error, f"read {path}")
            return f"cannot be read ({error.strerror})"
        return None

    def check(self, folder: Path, *, checksum: bool = False) -> None:
        if fault := self.fault(folder, checksum=checksum):
            raise DataError(f"{folder / self.name} {fault}. {RESTORE_ADVICE}")


class Shard(StoredFile, frozen=True):
    split: str
    examples: int
    sidecars: list[StoredFile] = Field(default_factory=list)


class UnreadGroup(BaseModel, frozen=True):
    """Files or columns of a source that nothing uses."""

    source: str = ""
    """Its name, if there are several."""
    pattern: str = ""
    """Of the files' paths below the source."""
    example: str = ""
    """One of those paths."""
    columns: list[str] = Field(default_factory=list)
    count: int
    advice: str
    """The setting that would use them."""
    warn: bool
    """Whether using them could change the result."""

    def __str__(self) -> str:
        if self.columns:
            more = ", ..." if len(self.columns) > _COLUMNS_SHOWN else ""
            names = ", ".join(f"{name!r:.60}" for name in self.columns[:_COLUMNS_SHOWN])
            what = f"{names}{more} ({counted(self.count, 'column')})"
        else:
            example = f", such as {self.example}" if self.example != self.pattern else ""
            what = f"{self.pattern} ({counted(self.count, 'file')}{example})"
        where = f" in {self.source}" if self.source else ""
        return f"{'check: ' if self.warn else ''}unread{where}: {what}: {self.advice}"


class Manifest(BaseModel, frozen=True):
    format_version: int
    kind: str
    format: str
    fingerprint: str
    """Digest of the examples' ids, splits and labels. The same in both shard formats."""
    splits: dict[str, int]
    arrays: dict[str, str]
    """Each stored array's dtype, or `bytes`."""
    settings: dict[str, Any]
    fitted: dict[str, Any]
    """What the kind of data learned from the train split, such as a vocabulary."""
    split_cuts: dict[str, str]
    """Where each split that is given as a fraction ends in hash order."""
    split_by: str | None = None
    """The field whose examples those splits keep together, where the config names none."""
    source_digest: str
    code_digests: dict[str, str] | None = None
    """By the hash of each offline transform, the digest that the shards know it by."""
    rejected: int
    notes: dict[str, int]
    unread: list[UnreadGroup] = Field(default_factory=list)
    index: StoredFile
    shards: list[Shard]

    def files(self) -> list[StoredFile]:
        return [self.index, *(file for shard in self.shards for file in (shard, *shard.sidecars))]

    def model_dump_json(self, **options: Any) -> str:
        """The file's text. Its last key is a checksum of all that comes before that key's line."""
        head = super().model_dump_json(**options).removesuffix("}").rstrip() + ","
        return f'{head}\n "crc32c": "{google_crc32c.value(head.encode()):08x}"\n}}'


class NewerFormat(DataError):
    """Stored by a later release. Nothing may rebuild over it."""


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    try:
        text = path.read_bytes()
        if (line := _CHECKSUM_LINE.search(text)) and google_crc32c.value(text[: line.start()]) != int(line[1], 16):
            raise DataError(f"{path} is damaged, or was edited: its checksum does not match. {RESTORE_ADVICE}")
        content = json.loads(text)
        check_format_version(path, content["format_version"], FORMAT_VERSION, NewerFormat)
        return Manifest.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {MANIFEST}" if isinstance(folder, Url) or folder.exists() else "it does not exist"
        raise ConfigError(
            f"{folder} is not a dataset: {cause}. "
            "Check the path, or build the dataset with `feedline preprocess` or builder.prepare()."
        ) from None
    except OSError as error:
        raise_if_out_of_descriptors(error, f"read {path}")
        raise SetupError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    except ConfigError:
        raise
    except (ValidationError, ValueError, KeyError, TypeError):
        raise DataError(f"{path} is damaged, or is not a feedline manifest. {RESTORE_ADVICE}") from None
