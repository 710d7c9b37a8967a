"""The dataset folder while a job writes to it. Files are made in a scratch folder, and appear whole or not at all."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, DataError, FeedlineError, SetupError
from feedline.preprocess.sources.discovery import Rejection
from feedline.preprocess.sources.source import digest
from feedline.store.atomic import commit, sha256_of
from feedline.store.formats import WRITERS
from feedline.store.index import Index
from feedline.store.manifest import MANIFEST, REJECTED, Manifest, NewerFormat, StoredFile, read_manifest
from feedline.store.opening import DAMAGE_MARKS
from feedline.utils.url import Location, Url

WORK = ".feedline"
RECEIPTS = f"{WORK}/receipts"
DAMAGED = DAMAGE_MARKS
DONE = f"{WORK}/done"
ROUND = f"{WORK}/round"
_NAMED_BY_CONTENT = re.compile(rf"[\w-]+-[0-9a-f]{{16}}\.(feather|{'|'.join(WRITERS)})(\.idx)?")


class Output:
    def __init__(self, folder: Location, storage: StorageSettings, part: str = "") -> None:
        self._without_long_retries = folder
        self.folder = folder.with_retry_seconds(storage.retry_seconds) if isinstance(folder, Url) else folder
        self.local = (storage.cache / "jobs" / digest(str(folder)) if isinstance(folder, Url) else folder) / WORK
        """On this machine, for locks and scratch files."""
        self.part = part
        self.lease_name = f"{WORK}/{part or 'job'}.lease"
        """Of the file that locks a folder behind a URL."""
        self.scratch = self.local / "scratch" / part
        """Emptied before and after each job."""
        self.shared_scratch = self.local / "scratch" / "shared"
        """For all parts. It lasts until the next job that is no part."""

    def refuse_if_foreign(self) -> None:
        """Raise unless the folder is absent, empty or a dataset, so that nobody's files are overwritten."""
        folder = self._without_long_retries
        if isinstance(folder, Url):
            ours = bool((folder / WORK).files())
            is_file = not ours and folder.exists()
            names = [] if ours or is_file else [name.partition("/")[0] for name in folder.files()]
        else:
            ours = (folder / WORK).is_dir()
            is_file = folder.exists() and not folder.is_dir()
            names = os.listdir(folder) if folder.is_dir() else []
        if ours or (not is_file and all(name.startswith(".") or name == "lost+found" for name in names)):
            return
        if MANIFEST in names:
            read_manifest(folder)
            return
        raise ConfigError(
            f"{folder} exists and is not a feedline dataset, so nothing is written there. "
            "Point `dataset` (or --out) at a new or empty folder."
        )

    def refuse_if_read_only(self) -> None:
        """For a dry run, which cannot find out by writing."""
        existing = next(folder for folder in (self.local, *self.local.parents) if os.path.exists(folder))
        if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
            raise SetupError(f"cannot write to {existing}. Check the dataset's path and its permissions.")

    def is_reachable(self) -> bool:
        """Whether this process finds the folder that the job has locked."""
        with contextlib.suppress(OSError, FeedlineError):
            return (self._without_long_retries / self.lease_name).exists()
        return False

    def published(self) -> Manifest | None:
        """The current manifest. None if it is absent, or damaged and about to be replaced."""
        try:
            return read_manifest(self.folder)
        except NewerFormat:
            raise
        except (ConfigError, DataError):
            return None

    def published_index(self, manifest: Manifest | None) -> Index | None:
        """None if it is absent, or damaged and about to be replaced."""
        if not manifest or manifest.index.fault(self.folder, checksum=True):
            return None
        return Index(self.on_disk(manifest.index.name))

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The size of each file, by name."""
        folder = self.folder / subfolder if subfolder else self.folder
        if isinstance(folder, Url):
            return {name: entry.size for name, entry in folder.files(deep=False).items() if name[0] != "."}
        return {path.name: path.stat().st_size for path in sorted(folder.glob("*")) if path.is_file()}

    def on_disk(self, name: str) -> Path:
        """The file itself, or a copy that lasts as long as the job."""
        if isinstance(place := self.folder / name, Path):
            return place
        (copy := self.draft()).write_bytes(place.read_bytes())
        return copy

    def draft(self) -> Path:
        """A new path in the scratch folder, to write a file that `put` then moves into the dataset."""
        return self.scratch / uuid.uuid4().hex

    def put(self, draft: Path, name: str) -> None:
        if isinstance(place := self.folder / name, Url):
            place.upload(draft)
            draft.unlink()
        else:
            place.parent.mkdir(exist_ok=True)
            commit(draft, place)

    def commit_by_content(self, draft: Path, prefix: str, extension: str) -> StoredFile:
        checksum = sha256_of(draft)
        stored = StoredFile(name=f"{prefix}-{checksum[:16]}.{extension}", bytes=draft.stat().st_size, sha256=checksum)
        self.put(draft, stored.name)
        return stored

    def write(self, name: str, content: bytes) -> StoredFile:
        (draft := self.draft()).write_bytes(content)
        stored = StoredFile(name=Path(name).name, bytes=len(content), sha256=sha256_of(draft))
        self.put(draft, name)
        return stored

    def write_rejected(self, rejected: Iterable[Rejection]) -> None:
        self.write(REJECTED, "".join(json.dumps(entry._asdict()) + "\n" for entry in rejected).encode())

    def publish(self, manifest: Manifest) -> None:
        self.write(MANIFEST, manifest.model_dump_json(indent=1).encode())
        for subfolder in (DAMAGED, DONE):
            for name in self.sizes(subfolder):
                (self.folder / subfolder / name).unlink(missing_ok=True)

    def mark_damaged(self, names: Iterable[str]) -> bool:
        """Tells the next job which files to distrust. False if the dataset cannot be written to."""
        with contextlib.suppress(OSError, FeedlineError):
            for name in names:
                if isinstance(mark := self.folder / DAMAGED / name, Path):
                    mark.parent.mkdir(parents=True, exist_ok=True)
                mark.write_bytes(b"")
            return True
        return False

    def superseded(self, manifest: Manifest) -> dict[str, int]:
        """Files that earlier versions of the dataset used. A running trainer may still be reading them."""
        used = {file.name for file in manifest.files()}
        unused = {name: size for name, size in self.sizes().items() if name not in used}
        return {name: size for name, size in unused.items() if _NAMED_BY_CONTENT.fullmatch(name)}

    def prune(self, manifest: Manifest) -> None:
        for name in self.superseded(manifest):
            (self.folder / RECEIPTS / f"{name}.receipt").unlink(missing_ok=True)
            (self.folder / name).unlink(missing_ok=True)
