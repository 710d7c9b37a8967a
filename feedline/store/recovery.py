"""After a failed read of a shard: removes the cause if it can, and otherwise names it."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from feedline.errors import DataError, FeedlineError, warn
from feedline.store.cache import Cache
from feedline.store.files import file_state
from feedline.store.manifest import RESTORE_ADVICE, Shard, StoredFile, read_manifest
from feedline.utils.descriptors import raise_if_out_of_descriptors
from feedline.utils.url import Location, Url

# A copy that has written nothing for this long is taken to have ended.
COPY_IDLE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_MOST_FETCHES = 3


class DamagedShard(DataError):
    """It has the right size and can be read, but its bytes are not those that were written."""


class Recovery(contextlib.ExitStack):
    """Lasts for the attempts at one read, and keeps what it has fetched from eviction until then."""

    def __init__(self, cache: Cache, seconds: float) -> None:
        super().__init__()
        self._cache = cache
        self._deadline = time.monotonic() + seconds
        self._fetches: Counter[str] = Counter()
        self._tried: dict[Path, tuple[int, ...]] = {}

    def recover(self, folder: Location, shard: Shard) -> None:
        """Returns if the read is worth another attempt, and raises if not."""
        if isinstance(folder, Url):
            self._fetch_again(folder, shard)
        elif not self._has_changed(folder, shard):
            raise _local_error(folder, shard)

    def _fetch_again(self, folder: Url, shard: Shard) -> None:
        copy = self._cache.path_of(shard)
        self._fetches[shard.sha256] += 1
        if self._fetches[shard.sha256] > _MOST_FETCHES:
            raise DataError(
                f"{copy}, the cached copy of {folder / shard.name}, {_cause(copy)}, even after it was fetched again. "
                "Check the disk, or point `storage.cache` at another."
            )
        try:
            if self._cache.repair(folder, shard):
                warn(f"{copy}, the cached copy of {folder / shard.name}, is damaged, and is fetched again.")
            self.enter_context(self._cache.pinned([(folder, shard)]))
        except DataError as error:
            raise pruned_error([(folder, shard)]) or error from None

    def _has_changed(self, folder: Path, shard: Shard) -> bool:
        """Since the last attempt. A shard that is short or missing may be in the middle of a copy, and is awaited."""
        path = folder / shard.name
        size, state = _size_and_state(path)
        if size < 0 and (error := pruned_error([(folder, shard)])):
            raise error
        last_change = time.monotonic()
        while size < shard.bytes and time.monotonic() < min(last_change + COPY_IDLE_SECONDS, self._deadline):
            time.sleep(_POLL_SECONDS)
            earlier = state
            size, state = _size_and_state(path)
            if state != earlier:
                last_change = time.monotonic()
        tried = self._tried.get(path)
        self._tried[path] = state
        return size >= shard.bytes and (tried is None or (tried != state and time.monotonic() < self._deadline))


def pruned_error(files: Sequence[tuple[Location, StoredFile]]) -> DataError | None:
    """If one of these is gone because its dataset no longer has it. To copy it again would be the wrong advice."""
    for folder in dict.fromkeys(folder for folder, _ in files):
        with contextlib.suppress(FeedlineError, OSError):
            current = {shard.name for shard in read_manifest(folder).shards}
            dropped = (folder / file.name for own, file in files if own == folder and file.name not in current)
            if gone := next((path for path in dropped if not path.exists()), None):
                return DataError(
                    f"{gone} is gone: the dataset was updated and pruned after this process opened it. Start the run "
                    "again to use the new dataset. Use `feedline preprocess --prune` only between runs."
                )
    return None


def rebuild_advice(folder: Location) -> str:
    return f"Copy it again, or run `feedline verify` on {folder} and then `feedline preprocess`, which rebuilds it."


def _size_and_state(path: Path) -> tuple[int, tuple[int, ...]]:
    try:
        status = path.stat()
    except OSError:
        return -1, ()
    return status.st_size, file_state(status)


def _cause(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.read(1)
    except OSError as error:
        raise_if_out_of_descriptors(error, f"read {path}")
        return f"cannot be read ({error.strerror})"
    return "does not match the checksums in the index"


def _local_error(folder: Path, shard: Shard) -> DataError:
    path = folder / shard.name
    if fault := shard.fault(folder):
        return DataError(f"{path} {fault}. {RESTORE_ADVICE}")
    if (fault := shard.fault(folder, checksum=True)) is None:
        return DataError(
            f"{path} is intact now, but gave wrong bytes or none. If it was replaced after this process opened it, "
            f"start the run again. If not, check the disk and the memory, and run `feedline verify` on {folder}."
        )
    if fault.startswith("cannot be read"):
        return DataError(f"{path} {fault}. Check its permissions and the disk.")
    return DamagedShard(f"{path} {fault}. {rebuild_advice(folder)}")
