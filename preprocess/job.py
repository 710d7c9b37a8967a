"""One run of preprocessing.

1. Lock the dataset's folder, and gather the examples of all sources.
2. Plan: assign the splits, see which shards can be kept, and divide the rest into tasks.
3. Convert: run the tasks, each of which writes shards.
4. Publish: fit what the kind learns from the data, then write the index and, last, the manifest.
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from feedline.config.schema import Config
from feedline.errors import ConfigError, FeedlineError, SetupError, os_errors_explained, require_extra
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Converter
from feedline.preprocess.execution.local import read_examples, run_tasks
from feedline.preprocess.execution.locks import locked
from feedline.preprocess.execution.on_ray import run_on_ray
from feedline.preprocess.execution.parts import collect_done, record_done
from feedline.preprocess.execution.progress import show_progress
from feedline.preprocess.execution.shared_tasks import PartTasks, SharedTasks
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult, plan_tasks, without_written
from feedline.preprocess.execution.workers import Workers
from feedline.preprocess.output.dry_run import DryRun, refusal_for
from feedline.preprocess.output.folder import RECEIPTS, WORK, Output
from feedline.preprocess.output.publish import write_index
from feedline.preprocess.output.receipts import (
    Receipt,
    count_examples,
    intact_receipts,
    load_receipts,
    shards_with_receipts,
    take_inventory,
)
from feedline.preprocess.output.shards import ShardTarget
from feedline.preprocess.output.splits import GROUPED_BY, Cuts, subjects_in_several_splits
from feedline.preprocess.output.staleness import changed_settings
from feedline.preprocess.output.summary import Summary, check_rejected
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.detection import recorded_settings
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.gather import Gathered, gather, needs_scratch
from feedline.preprocess.sources.mirror import Mirror
from feedline.preprocess.sources.source import digest
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.spill.arrow import in_batches
from feedline.preprocess.spill.texts import hashes_of, is_among
from feedline.store.example import Example
from feedline.store.fields import Fields
from feedline.store.manifest import MANIFEST, Manifest

# Raising it makes every update convert everything. A dataset's format version may rise without that.
_SHARD_GENERATION = 1


class _JobPlan(NamedTuple):
    gathered: Gathered
    published: Manifest | None
    sources: SourceTable
    cuts: Cuts
    kept: list[Receipt]
    """Of the shards that need not be made again."""
    context: TaskContext
    tasks: list[Task]


def _note_partial_refit(plan: _JobPlan) -> None:
    preprocessor = plan.gathered.preprocessor
    outdated = not all(receipt.has_summaries(preprocessor.summary_names) for receipt in plan.kept)
    if plan.published and (outdated or preprocessor.surveys):
        note = "--finish converts nothing, so it keeps a median spacing, and shards that an earlier release made"
        plan.gathered.found.notes[f"{CHECK}{note}; to renew those too, run --refit alone"] = 1


@dataclass
class Job:
    """Builds the dataset of a config. The options are those of `feedline preprocess`."""

    config: Config
    workers: int | None = None
    executor: str = "local"
    refit: bool = False
    prune: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise ConfigError(f"workers is {self.workers}; give 0 or more, or leave it out for one a core")
        if self.executor not in ("local", "ray"):
            raise ConfigError(f"executor is {self.executor!r}; use local or ray")
        if self.executor == "ray":
            require_extra("ray", "ray", "--executor ray")
        if not self.config.preprocess.source:
            raise ConfigError(
                f"there is no source to build {self.config.dataset} from. "
                "Add `preprocess: {source: {path: FOLDER}}` to the config, or pass --source."
            )
        self._clock = StageClock()
        self._workers = Workers(self.workers)
        self._started = time.monotonic()
        self._output = Output(self.config.dataset, self.config.storage)

    def run(self, *, only_publish: bool = False) -> Summary:
        """Build the dataset, or bring it up to date. With `only_publish`, parts must have converted everything."""
        with self._lock() as gathered:
            # Parts do not refit, and their tasks must be found again.
            plan = self._plan(gathered, refit=self.refit and not only_publish)
            if self.refit and only_publish:
                _note_partial_refit(plan)
            return self._publish(
                plan,
                collect_done(self._output, plan.tasks) if only_publish else self._convert(plan.context, plan.tasks),
            )

    def run_if_missing(self) -> Summary | None:
        """Like `run`, but None if another process published first, as when every rank calls `prepare()`."""
        with self._lock() as gathered:
            if (self._output.folder / MANIFEST).exists():
                return None
            plan = self._plan(gathered)
            return self._publish(plan, self._convert(plan.context, plan.tasks))

    def run_part(self, number: int, parts: int) -> dict[str, int]:
        """Convert one of several parts of the tasks, and publish nothing. Returns counts for the report."""
        part = number % parts
        self._output = Output(self.config.dataset, self.config.storage, f"part-{part}-of-{parts}")
        shared = SharedTasks(self.config, self._output, parts)
        with self._lock(may_gather=False):
            converter, tasks, known_shards = shared.for_part(part, self._plan_for_parts)
            target = self._target(converter.preprocessor)
            new_shards = sorted(set(shards_with_receipts(self._output)).difference(known_shards))
            tasks = without_written(tasks, intact_receipts(self._output, new_shards, target.settings_digest))
            result = self._convert(TaskContext(converter, target), tasks, parts)
            shared.mark_done(part)
            converted = count_examples(load_receipts(self._output, result.shards))
        return {"tasks": len(tasks), "converted": converted, "rejected": len(result.rejected)}

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[DryRun]:
        """Gather and split the examples, and write nothing to the dataset. What is unpacked lasts for the block."""
        with contextlib.ExitStack() as stack:
            with os_errors_explained("make a dry run", "Check the paths, and the space in the folder TMPDIR."):
                self._output.refuse_if_foreign()
                self._output.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="feedline-")), WORK)
                self._output.scratch.mkdir()
                gathered = gather(self.config, self._output.scratch, self._clock.enter)
            sources = gathered.found.sources
            refusal: FeedlineError | None
            try:
                self._output.refuse_if_read_only()
                sources, _ = self._split(gathered, self._output.published())
                refusal = refusal_for(len(sources), len(gathered.found.rejected), self.config.preprocess.max_rejected)
            except FeedlineError as error:  # What was read is still worth seeing, and often shows the cause.
                refusal = error
            yield DryRun(self.config.preprocess.source, gathered, sources, refusal)

    @contextlib.contextmanager
    def _lock(self, *, may_gather: bool = True) -> Iterator[Gathered | None]:
        """Step 1. Gathering comes first where it writes nothing, so that a wrong source leaves no folder behind."""
        try:
            self._output.refuse_if_foreign()
            gathered = self._gather(self._output.scratch) if may_gather and not needs_scratch(self.config) else None
            self._clock.enter(None)
            with locked(self._output):
                yield gathered
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._output.folder}: {error.strerror or error}. "
                "Free some space or check the path and its permissions, then run again; finished shards are kept."
            ) from None
        finally:
            self._workers.close()

    def _gather(self, scratch: Path) -> Gathered:
        return gather(self.config, scratch, self._clock.enter, self._start_workers)

    def _start_workers(self, files: int) -> None:
        """An update may have nothing to convert, and neither has a job whose parts have done it all."""
        if self.executor == "local" and not self._output.sizes(RECEIPTS):
            self._workers.start_early(files)

    def _plan_for_parts(self, scratch: Path) -> PartTasks:
        known_shards = shards_with_receipts(self._output)
        plan = self._plan(self._gather(scratch))
        return PartTasks(plan.context.converter, plan.tasks, known_shards)

    def _plan(self, gathered: Gathered | None, *, refit: bool = False) -> _JobPlan:
        """Step 2."""
        gathered = gathered or self._gather(self._output.scratch)
        preprocessor = gathered.preprocessor
        settings = self.config.preprocess
        published = self._output.published()
        sources, cuts = self._split(gathered, published)
        earlier = published if published and published.kind == preprocessor.kind and not refit else None
        if preprocessor.surveys:
            preprocessor.survey(sources, earlier, partial(self._read_all, gathered.mirror))

        target = self._target(preprocessor)
        inventory = take_inventory(self._output, target.settings_digest, sources, published, preprocessor, refit=refit)
        tasks = plan_tasks(inventory, target)
        self._clock.enter(None)
        context = TaskContext(Converter(preprocessor, gathered.mirror, settings.max_seconds_per_file), target)
        kept = inventory.published + inventory.unpublished
        return _JobPlan(gathered, published, inventory.sources, cuts, kept, context, tasks)

    def _target(self, preprocessor: Preprocessor) -> ShardTarget:
        settings = self.config.preprocess
        shaping = [settings.format, settings.shard_size, preprocessor.shard_settings, preprocessor.transforms.digests()]
        settings_digest = digest([_SHARD_GENERATION, preprocessor.kind, *shaping])
        return ShardTarget(
            self._output, settings.format, settings.shard_size, settings_digest, bool(settings.transforms)
        )

    def _read_all(self, mirror: Mirror, reader: Preprocessor, sources: SourceTable) -> list[Example]:
        converter = Converter(reader, mirror, self.config.preprocess.max_seconds_per_file)
        return read_examples(converter, sources, self._workers, self._clock)

    def _split(self, gathered: Gathered, published: Manifest | None) -> tuple[SourceTable, Cuts]:
        """Under the same rules, the published dataset's examples stay where they are."""
        preprocessor = gathered.preprocessor
        found = gathered.found
        settings = self.config.preprocess
        earlier = Cuts()
        if published and published.settings.get("splits") == recorded_settings(settings, preprocessor.kind)["splits"]:
            earlier = self._published_cuts(published) | ({GROUPED_BY: published.split_by} if published.split_by else {})
            self._check_ids_stay(found, published)
        sources, cuts = preprocessor.split(found.sources, settings.splits if found.sources else None, earlier)
        if GROUPED_BY in cuts and (subjects := subjects_in_several_splits(sources)):
            advice = "set `preprocess.splits.by` to subject to divide them anew, or to id if that is meant"
            found.notes[f"{CHECK}subjects in more than one split, such as {subjects[0]!r}; {advice}"] = len(subjects)
        return sources, cuts

    def _check_ids_stay(self, found: Discovery, published: Manifest) -> None:
        """Splits by id hash it, so an example with a new one may move from validation to training."""
        splits = self.config.preprocess.splits
        if not (found.other_ids and splits and splits.fractions and (splits.by or published.split_by or "id") == "id"):
            return
        if not (index := self._output.published_index(published)):
            return
        before = hashes_of(each for ids in in_batches(index.columns["id"]) for each in ids.to_pylist())
        gone = before[~is_among(before, hashes_of(found.sources.ids()))]
        if renamed := min(compress(found.other_ids, is_among(hashes_of(found.other_ids), gone)), default=None):
            unusable = "".join(f" {path}: {reason}." for path, reason in found.rejected[:1])
            raise ConfigError(
                f"{self._output.folder}: examples such as {renamed!r} would get new ids, and so could move to "
                f"another split, since packs that repeat their ids were added or lost.{unusable} Restore a lost pack, "
                "give new ones as a further source with a `name`, or build the dataset in a new folder."
            )

    def _published_cuts(self, published: Manifest) -> Cuts:
        splits = self.config.preprocess.splits
        if not (splits and splits.stratify and (index := self._output.published_index(published))):
            return published.split_cuts
        shards = index.numbers("shard").tolist()
        return dict(zip(index.columns["id"].to_pylist(), (published.shards[n].split for n in shards), strict=True))

    def _convert(self, context: TaskContext, tasks: list[Task], parts: int | None = None) -> TaskResult:
        """Step 3. One of several `parts` records each task's result for the job that publishes."""
        total = TaskResult()
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(show_progress(tasks))
            if self.executor == "ray":
                results = run_on_ray(context, tasks, self.workers, self._clock, advance)
            else:
                results = run_tasks(context, tasks, self._workers, self._clock, advance)
            stack.callback(results.close)
            for task, result in results:
                total.add(result)
                if parts:
                    record_done(self._output, task, result, parts)
        return total

    def _publish(self, plan: _JobPlan, result: TaskResult) -> Summary:
        """Step 4."""
        preprocessor = plan.gathered.preprocessor
        found = plan.gathered.found
        unread = plan.gathered.unread
        published = plan.published
        settings = self.config.preprocess
        output = self._output
        made = load_receipts(output, result.shards)
        if len(made) < len(result.shards):
            raise SetupError(
                f"files that this job wrote to {output.folder} are gone or damaged. Check the disk, and run again."
            )
        rejected = sorted(found.rejected + result.rejected)
        notes = found.notes + result.notes
        output.write_rejected(rejected)
        check_rejected(output.folder, rejected, count_examples(plan.kept + made), notes, unread, settings.max_rejected)

        self._clock.enter("fit")
        earlier = published if published and published.kind == preprocessor.kind and not self.refit else None
        earlier_index = output.published_index(earlier)
        manifest = write_index(
            output,
            preprocessor,
            plan.kept + made,
            plan.sources,
            earlier.fitted if earlier else {},
            Fields([earlier_index], output.folder) if earlier_index else None,
            notes,
            format=settings.format,
            settings=recorded_settings(settings, preprocessor.kind),
            split_cuts={name: cut for name, cut in plan.cuts.items() if name != GROUPED_BY},
            split_by=plan.cuts.get(GROUPED_BY),
            source_digest=plan.gathered.digest,
            code_digests=plan.gathered.code.after_running(),
            unread=unread,
            rejected=len(rejected),
        )
        output.publish(manifest)
        self._clock.enter(None)
        if self.prune:
            output.prune(manifest)

        seconds = time.monotonic() - self._started
        superseded = sum(output.superseded(manifest).values())
        changes = changed_settings(published, settings) if published else []
        converted = count_examples(made)
        source_bytes = int(plan.sources.sizes().sum())
        advice = preprocessor.advise_on_size(source_bytes, sum(shard.bytes for shard in manifest.shards))
        stages = self._clock.seconds
        return Summary(output.folder, manifest, rejected, converted, seconds, stages, superseded, changes, advice)
