"""One run of preprocessing: discover, split, convert what is not yet in a shard, publish."""

import contextlib
import math
import time
from collections.abc import Iterator

from feedline.config.schema import Config
from feedline.errors import ConfigError, DataError, SetupError
from feedline.preprocess.kinds import recipe_for, recorded_settings
from feedline.preprocess.output import Output
from feedline.preprocess.progress import show_progress
from feedline.preprocess.publish import write_index
from feedline.preprocess.receipts import Receipt, reusable_receipts
from feedline.preprocess.recipe import Discovery, Rejection, Source, digest
from feedline.preprocess.shards import ShardPacker
from feedline.preprocess.splits import assign_splits
from feedline.preprocess.summary import Summary, list_rejected
from feedline.preprocess.workers import convert_all
from feedline.store.example import TooLarge
from feedline.store.manifest import FORMAT_VERSION, MANIFEST, Manifest, NewerFormat, read_manifest


class Job:
    def __init__(self, config: Config, *, workers: int | None = None, refit: bool = False, prune: bool = False) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"workers is {workers}; give at least 1, or leave it out for one a core")
        self._settings, self._workers, self._refit, self._prune = config.preprocess, workers, refit, prune
        self._recipe = recipe_for(config)
        self._recorded = recorded_settings(config, self._recipe.kind)
        self._output = Output(config.dataset)
        self._shard_digest = digest(
            [FORMAT_VERSION, self._settings.format, self._settings.shard_size, self._recipe.shard_settings]
        )

    def run(self) -> Summary:
        """Build the dataset, or bring it up to date."""
        started = time.monotonic()
        with self._locked_discovery() as found:
            return self._build(found, started)

    def run_if_missing(self) -> Summary | None:
        """None if another process published the dataset first, as when every rank calls `prepare()`."""
        started = time.monotonic()
        with self._locked_discovery() as found:
            return None if (self._output.folder / MANIFEST).exists() else self._build(found, started)

    @contextlib.contextmanager
    def _locked_discovery(self) -> Iterator[Discovery]:
        try:
            self._output.refuse_if_foreign()
            found = self._recipe.discover()  # Before the lock, so that a wrong source leaves no folder behind.
            with self._output.locked():
                yield found
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._output.folder}: {error.strerror or error}. "
                "Free some space or check the permissions, then run again; finished shards are kept."
            ) from None

    def _build(self, found: Discovery, started: float) -> Summary:
        published = self._published()
        same_splits = published is not None and published.settings.get("splits") == self._recorded["splits"]
        rules = self._settings.splits if found.sources else None
        splits, cuts = assign_splits(found.sources, rules, published.split_cuts if published and same_splits else {})

        split_by_stamp = {source.stamp: split for source, split in zip(found.sources, splits, strict=True)}
        kept = reusable_receipts(self._output, self._shard_digest, split_by_stamp, published)
        done = {stamp for receipt in kept for stamp in receipt.stamps}
        pending = [
            (source, split) for source, split in zip(found.sources, splits, strict=True) if source.stamp not in done
        ]
        made, failed = self._convert(sorted(pending, key=lambda item: item[1]))

        rejected = sorted(found.rejected + failed)
        self._output.write_rejected(rejected)
        self._check_losses(rejected, accepted=len(found.sources) - len(failed))
        manifest = write_index(
            self._output,
            self._recipe,
            kept + made,
            published.fitted if published and not self._refit else {},
            format=self._settings.format,
            settings=self._recorded,
            split_cuts=cuts,
            source_digest=found.digest(),
            rejected=len(rejected),
        )
        self._output.publish(manifest)
        if self._prune:
            self._output.prune(manifest)
        superseded = sum(path.stat().st_size for path in self._output.superseded(manifest))
        seconds = time.monotonic() - started
        return Summary(self._output.folder, manifest, rejected, len(pending) - len(failed), seconds, superseded)

    def _published(self) -> Manifest | None:
        try:
            return read_manifest(self._output.folder)
        except NewerFormat:
            raise
        except (ConfigError, DataError):  # Absent, or damaged and about to be replaced.
            return None

    def _convert(self, pending: list[tuple[Source, str]]) -> tuple[list[Receipt], list[Rejection]]:
        sources = [source for source, _ in pending]
        packer = ShardPacker(self._output, self._settings.format, self._settings.shard_size, self._shard_digest)
        failed = []
        with (
            contextlib.closing(packer),
            contextlib.closing(convert_all(self._recipe, sources, self._workers)) as outcomes,
            show_progress(len(sources), sum(source.size for source in sources)) as advance,
        ):
            for (source, split), outcome in zip(pending, outcomes, strict=True):
                if isinstance(outcome, Rejection):
                    failed.append(outcome)
                else:
                    try:
                        packer.add(source, split, outcome)
                    except TooLarge as error:
                        failed.append(Rejection(source.path, str(error)))
                advance(source.size)
            packer.flush()
        return packer.receipts, failed

    def _check_losses(self, rejected: list[Rejection], accepted: int) -> None:
        listing = list_rejected(self._output.folder, rejected)
        if not accepted:
            raise DataError(f"no example could be used, so nothing was published.\n{listing}")
        share, limit = len(rejected) / (accepted + len(rejected)), self._settings.max_rejected
        if share > limit:
            raise DataError(
                f"{share:.1%} of the examples were rejected, more than `max_rejected` ({limit * 100:g}%), so the "
                f"dataset was not published.\n{listing}\nMend the files, or accept the loss with "
                f"--set preprocess.max_rejected={math.ceil(share * 100)}% (or that key in the config). "
                f"The {accepted:,} good examples are in shards and will not be converted again."
            )
