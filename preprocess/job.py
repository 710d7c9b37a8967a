"""One run of preprocessing: discover, split, convert what is not yet in a shard, publish."""

import contextlib
import math
import time
from collections import Counter
from dataclasses import replace

from feedline.config.schema import Config
from feedline.errors import ConfigError, DataError, FeedlineError, SetupError
from feedline.preprocess.clock import StageClock
from feedline.preprocess.kinds import recorded_settings
from feedline.preprocess.output import Output
from feedline.preprocess.progress import show_progress
from feedline.preprocess.publish import write_index
from feedline.preprocess.receipts import Receipt, reusable_receipts
from feedline.preprocess.recipe import Converted, Cuts, Discovery, Recipe, Rejection, Source, digest
from feedline.preprocess.shards import ShardPacker
from feedline.preprocess.sources import Gathered, as_given, gather, needs_scratch
from feedline.preprocess.splits import assign_splits
from feedline.preprocess.summary import Summary, list_rejected
from feedline.preprocess.workers import convert_all, units_of
from feedline.store.example import DoesNotFit
from feedline.store.manifest import FORMAT_VERSION, MANIFEST, Manifest, NewerFormat, read_manifest


class Job:
    def __init__(self, config: Config, *, workers: int | None = None, refit: bool = False, prune: bool = False) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"workers is {workers}; give at least 1, or leave it out for one a core")
        if not config.preprocess.source:
            raise ConfigError(
                f"there is no source to build {config.dataset} from. "
                "Add `preprocess: {source: {path: FOLDER}}` to the config, or pass --source."
            )
        self._config, self._settings = config, config.preprocess
        self._workers, self._refit, self._prune = workers, refit, prune
        self._output, self._clock = Output(config.dataset), StageClock()

    def run(self) -> Summary:
        """Build the dataset, or bring it up to date."""
        summary = self._run(only_if_missing=False)
        assert summary
        return summary

    def run_if_missing(self) -> Summary | None:
        """None if another process published the dataset first, as when every rank calls `prepare()`."""
        return self._run(only_if_missing=True)

    def _run(self, *, only_if_missing: bool) -> Summary | None:
        started, output = time.monotonic(), self._output
        try:
            output.refuse_if_foreign()
            # Before the lock if possible, so that a wrong source leaves no folder behind.
            gathered = None if needs_scratch(self._config) else self._gather()
            with output.locked():
                if only_if_missing and (output.folder / MANIFEST).exists():
                    return None
                return self._build(gathered or self._gather(), started)
        except OSError as error:
            raise SetupError(
                f"cannot write to {output.folder}: {error.strerror or error}. "
                "Free some space or check the permissions, then run again; finished shards are kept."
            ) from None

    def _gather(self) -> Gathered:
        try:
            return gather(self._config, self._output.scratch, self._clock.enter)
        except FeedlineError as error:
            if (message := self._as_given(str(error))) == str(error):
                raise
            raise (DataError if isinstance(error, DataError) else type(error))(message) from None
        finally:
            self._clock.enter(None)

    def _as_given(self, text: str) -> str:
        return as_given(text, self._config, self._output.scratch)

    def _build(self, gathered: Gathered, started: float) -> Summary:
        recipe, found, source_digest = gathered
        published, recorded = self._published(), recorded_settings(self._settings, recipe.kind)
        same_splits = published is not None and published.settings.get("splits") == recorded["splits"]
        sources, cuts = self._split(recipe, found.sources, published.split_cuts if published and same_splits else {})

        shaping = [self._settings.format, self._settings.shard_size, recipe.shard_settings, recipe.transforms.digests()]
        shard_digest = digest([FORMAT_VERSION, recipe.kind, *shaping])
        split_by_stamp = {source.stamp: str(source.split) for source in sources}
        kept = reusable_receipts(self._output, shard_digest, split_by_stamp, published)
        done = {stamp for receipt in kept for stamp in receipt.stamps}
        made = self._convert(recipe, [source for source in sources if source.stamp not in done], shard_digest, found)

        converted = sum(receipt.facts.shard.examples for receipt in made)
        rejected = sorted(Rejection(*map(self._as_given, entry)) for entry in found.rejected)
        self._output.write_rejected(rejected)
        self._check_losses(rejected, len(done) + converted, found.notes)
        self._clock.enter("fit")
        manifest = write_index(
            self._output,
            recipe,
            kept + made,
            published.fitted if published and published.kind == recipe.kind and not self._refit else {},
            found.notes,
            format=self._settings.format,
            settings=recorded,
            split_cuts=cuts,
            source_digest=source_digest,
            rejected=len(rejected),
        )
        self._output.publish(manifest)
        self._clock.enter(None)
        if self._prune:
            self._output.prune(manifest)
        superseded = sum(path.stat().st_size for path in self._output.superseded(manifest))
        seconds, stages = time.monotonic() - started, dict(self._clock.seconds)
        return Summary(self._output.folder, manifest, rejected, converted, seconds, stages, superseded)

    def _split(self, recipe: Recipe, sources: list[Source], earlier: Cuts) -> tuple[list[Source], Cuts]:
        rules = self._settings.splits if sources else None
        if parts := recipe.cut(sources, rules, earlier):
            return parts
        splits, cuts = assign_splits(sources, rules, earlier)
        return [replace(source, split=split) for source, split in zip(sources, splits, strict=True)], cuts

    def _published(self) -> Manifest | None:
        try:
            return read_manifest(self._output.folder)
        except NewerFormat:
            raise
        except (ConfigError, DataError):  # Absent, or damaged and about to be replaced.
            return None

    def _convert(self, recipe: Recipe, sources: list[Source], shard_digest: str, found: Discovery) -> list[Receipt]:
        """What is rejected or dropped on the way goes into `found`."""
        units = units_of(sources)
        packer = ShardPacker(self._output, self._settings.format, self._settings.shard_size, shard_digest)
        with (
            contextlib.closing(packer),
            contextlib.closing(convert_all(recipe, units, self._workers, self._clock)) as results,
            show_progress(len(units), sum(unit[0].size for unit in units)) as advance,
        ):
            for unit, outcomes in zip(units, results, strict=True):
                self._clock.enter("write")
                for source, outcome in zip(unit, outcomes, strict=True):
                    if isinstance(outcome, Converted):
                        try:
                            packer.add(source, outcome)
                        except DoesNotFit as error:
                            found.reject(source.path, str(error))
                    elif isinstance(outcome, Rejection):
                        found.rejected.append(outcome)
                    else:
                        found.notes[str(outcome)] += 1
                advance(unit[0].size)
            packer.flush()
        return packer.receipts

    def _check_losses(self, rejected: list[Rejection], accepted: int, notes: Counter[str]) -> None:
        listing = list_rejected(self._output.folder, rejected)
        if not accepted:
            causes = [*(f"{note}: {count:,}" for note, count in notes.items()), *[listing] * bool(rejected)]
            raise DataError("\n".join(["no example could be used, so nothing was published.", *causes]))
        share, limit = len(rejected) / (accepted + len(rejected)), self._settings.max_rejected
        if share > limit:
            raise DataError(
                f"{share:.1%} of the examples were rejected, more than `max_rejected` ({limit * 100:g}%), so the "
                f"dataset was not published.\n{listing}\nMend the files, or accept the loss with "
                f"--set preprocess.max_rejected={math.ceil(share * 100)}% (or that key in the config). "
                f"The {accepted:,} good examples are in shards and will not be converted again."
            )
