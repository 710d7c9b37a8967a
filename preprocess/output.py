"""The dataset folder while a job writes to it."""

import contextlib
import json
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from feedline.errors import ConfigError
from feedline.preprocess.recipe import Rejection
from feedline.store.atomic import commit, sha256_of
from feedline.store.formats import WRITERS
from feedline.store.manifest import MANIFEST, REJECTED, Manifest, StoredFile, read_manifest

_WORK = ".feedline"
SCRATCH = Path(_WORK, "scratch")
_NAMED_BY_CONTENT = re.compile(rf"[\w-]+-[0-9a-f]{{16}}\.(feather|{'|'.join(WRITERS)})(\.idx)?")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._receipts = folder / _WORK / "receipts"
        self.scratch = folder / SCRATCH
        """Emptied before and after each job."""

    def refuse_if_foreign(self) -> None:
        if not self.folder.exists() or (self.folder / _WORK).is_dir():
            return
        if self.folder.is_dir():
            if (self.folder / MANIFEST).exists():
                read_manifest(self.folder)
                return
            if all(path.name.startswith(".") or path.name == "lost+found" for path in self.folder.iterdir()):
                return
        raise ConfigError(
            f"{self.folder} exists and is not a feedline dataset, so nothing is written there. "
            "Point `dataset` (or --out) at a new or empty folder."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One job at a time; others wait, and then find the work done."""
        self._receipts.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / _WORK / "lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            print(f"Waiting for another job that is writing {self.folder}", file=sys.stderr)
            lock.acquire()
        try:
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            lock.release()

    def draft(self, name: str) -> Path:
        return self.scratch / name

    def receipt_path(self, shard_name: str) -> Path:
        return self._receipts / f"{shard_name}.receipt"

    def receipt_paths(self) -> list[Path]:
        return sorted(self._receipts.glob("*.receipt"))

    def commit_by_content(self, draft: Path, prefix: str, extension: str) -> StoredFile:
        checksum = sha256_of(draft)
        stored = StoredFile(name=f"{prefix}-{checksum[:16]}.{extension}", bytes=draft.stat().st_size, sha256=checksum)
        commit(draft, self.folder / stored.name)
        return stored

    def write(self, name: str, content: bytes) -> StoredFile:
        draft = self.draft(name)
        draft.write_bytes(content)
        stored = StoredFile(name=name, bytes=len(content), sha256=sha256_of(draft))
        commit(draft, self.folder / name)
        return stored

    def write_rejected(self, rejected: Iterable[Rejection]) -> None:
        self.write(REJECTED, "".join(json.dumps(entry._asdict()) + "\n" for entry in rejected).encode())

    def publish(self, manifest: Manifest) -> None:
        self.write(MANIFEST, manifest.model_dump_json(indent=1).encode())

    def superseded(self, manifest: Manifest) -> list[Path]:
        """Files that earlier versions of the dataset used. A running trainer may still be reading them."""
        used = {file.name for file in manifest.files()}
        return [
            path for path in self.folder.iterdir() if _NAMED_BY_CONTENT.fullmatch(path.name) and path.name not in used
        ]

    def prune(self, manifest: Manifest) -> None:
        for path in self.superseded(manifest):
            self.receipt_path(path.name).unlink(missing_ok=True)
            path.unlink()
