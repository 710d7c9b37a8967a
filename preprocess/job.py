"""One run of preprocessing: discover, split, convert what is not yet in a shard, publish."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from feedline.config.schema import Config
from feedline.errors import ConfigError, DataError, SetupError
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.conversion import Conversion
from feedline.preprocess.execution.locks import locked
from feedline.preprocess.execution.on_ray import require_ray, run_on_ray
from feedline.preprocess.execution.parts import collect_done, record_done
from feedline.preprocess.execution.progress import show_progress
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult, plan_tasks, run_tasks
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.publish import write_index
from feedline.preprocess.output.receipts import Receipt, load_receipts, take_inventory
from feedline.preprocess.output.splits import assign_splits
from feedline.preprocess.output.staleness import changed_settings
from feedline.preprocess.output.summary import Summary, list_rejected
from feedline.preprocess.preprocessor import Cuts, Preprocessor, Rejection, Source, digest
from feedline.preprocess.sources.detection import recorded_settings
from feedline.preprocess.sources.gather import Gathered, Gatherer, needs_scratch
from feedline.store.manifest import FORMAT_VERSION, MANIFEST, Manifest, NewerFormat, read_manifest


class _Plan(NamedTuple):
    gathered: Gathered
    published: Manifest | None
    cuts: Cuts
    kept: list[Receipt]
    work: TaskContext
    tasks: list[Task]


class Job:
    def __init__(
        self,
        config: Config,
        *,
        workers: int | None = None,
        executor: str = "local",
        refit: bool = False,
        prune: bool = False,
    ) -> None:
        if workers is not None and workers < 0:
            raise ConfigError(f"workers is {workers}; give 0 or more, or leave it out for one a core")
        if executor not in ("local", "ray"):
            raise ConfigError(f"executor is {executor!r}; use local or ray")
        if executor == "ray":
            require_ray()
        if not config.preprocess.source:
            raise ConfigError(
                f"there is no source to build {config.dataset} from. "
                "Add `preprocess: {source: {path: FOLDER}}` to the config, or pass --source."
            )
        self._config = config
        self._settings = config.preprocess
        self._workers = workers
        self._refit = refit
        self._prune = prune
        self._run_tasks = run_on_ray if executor == "ray" else run_tasks
        self._clock = StageClock()
        self._started = time.monotonic()
        self._use(Output(config.dataset, config.storage))

    def run(self, *, only_publish: bool = False) -> Summary:
        """Build the dataset, or bring it up to date. With `only_publish`, parts must have converted everything."""
        with self._locked() as gathered:
            plan = self._plan(gathered)
            return self._publish(plan, collect_done(self._output, plan.tasks) if only_publish else self._convert(plan))

    def run_if_missing(self) -> Summary | None:
        """None if another process published the dataset first, as when every rank calls `prepare()`."""
        with self._locked() as gathered:
            if (self._output.folder / MANIFEST).exists():
                return None
            plan = self._plan(gathered)
            return self._publish(plan, self._convert(plan))

    def run_part(self, number: int, parts: int) -> dict[str, int]:
        self._use(Output(self._config.dataset, self._config.storage, f"part-{number % parts}-of-{parts}"))
        with self._locked() as gathered:
            plan = self._plan(gathered)
            tasks = [task for task in plan.tasks if task.number % parts == number % parts]
            outcomes = self._convert(plan._replace(tasks=tasks), parts)
            made = load_receipts(self._output, [name for done in outcomes for name in done.shards])
        converted = sum(receipt.facts.shard.examples for receipt in made)
        return {"tasks": len(tasks), "converted": converted, "rejected": sum(len(done.rejected) for done in outcomes)}

    def _use(self, output: Output) -> None:
        self._output, self._gatherer = output, Gatherer(self._config, output.scratch)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Gathered | None]:
        try:
            self._output.refuse_if_foreign()
            # Before the lock if possible, so that a wrong source leaves no folder behind.
            gathered = None if needs_scratch(self._config) else self._gatherer.gather(self._clock.enter)
            self._clock.enter(None)
            with locked(self._output):
                yield gathered
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._output.folder}: {error.strerror or error}. "
                "Free some space or check the path and its permissions, then run again; finished shards are kept."
            ) from None

    def _plan(self, gathered: Gathered | None) -> _Plan:
        gathered = gathered or self._gatherer.gather(self._clock.enter)
        preprocessor = gathered.preprocessor
        settings = self._settings
        published = self._published()
        rules = recorded_settings(settings, preprocessor.kind)["splits"]
        earlier_cuts = published.split_cuts if published and published.settings.get("splits") == rules else {}
        sources, cuts = self._split(preprocessor, gathered.found.sources, earlier_cuts)

        shaping = [settings.format, settings.shard_size, preprocessor.shard_settings, preprocessor.transforms.digests()]
        settings_digest = digest([FORMAT_VERSION, preprocessor.kind, *shaping])
        conversion = Conversion(preprocessor, self._gatherer.mirror, settings.max_seconds_per_file)
        work = TaskContext(conversion, self._output, settings.format, settings.shard_size, settings_digest)
        by_stamp = {source.stamp: source for source in sources}
        inventory = take_inventory(self._output, settings_digest, by_stamp, published)
        tasks = plan_tasks(by_stamp, inventory, work)
        self._clock.enter(None)
        return _Plan(gathered, published, cuts, inventory.published + inventory.unpublished, work, tasks)

    def _convert(self, plan: _Plan, parts: int | None = None) -> list[TaskResult]:
        outcomes = []
        tasks = plan.tasks
        with (
            show_progress(sum(len(task.units) for task in tasks), sum(task.size for task in tasks)) as advance,
            contextlib.closing(self._run_tasks(plan.work, tasks, self._workers, self._clock, advance)) as results,
        ):
            for task, done in results:
                done.rejected = self._as_given(done.rejected)
                outcomes.append(done)
                if parts:
                    record_done(self._output, task, done, parts)
        return outcomes

    def _as_given(self, rejected: list[Rejection]) -> list[Rejection]:
        return [Rejection(*map(self._gatherer.as_given, entry)) for entry in rejected]

    def _publish(self, plan: _Plan, outcomes: list[TaskResult]) -> Summary:
        (preprocessor, found, source_digest) = plan.gathered
        published = plan.published
        output = self._output
        names = [name for done in outcomes for name in done.shards]
        if len(made := load_receipts(output, names)) < len(names):
            raise SetupError(
                f"files that this job wrote to {output.folder} are gone or damaged. Check the disk, and run again."
            )
        kept, converted = (sum(receipt.facts.shard.examples for receipt in each) for each in (plan.kept, made))
        rejected = sorted([*self._as_given(found.rejected), *(entry for done in outcomes for entry in done.rejected)])
        notes = sum((done.notes for done in outcomes), found.notes)
        output.write_rejected(rejected)
        self._check_losses(rejected, kept + converted, notes)
        self._clock.enter("fit")
        manifest = write_index(
            output,
            preprocessor,
            plan.kept + made,
            published.fitted if published and published.kind == preprocessor.kind and not self._refit else {},
            notes,
            format=self._settings.format,
            settings=recorded_settings(self._settings, preprocessor.kind),
            split_cuts=plan.cuts,
            source_digest=source_digest,
            rejected=len(rejected),
        )
        output.publish(manifest)
        self._clock.enter(None)
        if self._prune:
            output.prune(manifest)
        seconds = time.monotonic() - self._started
        superseded = sum(output.superseded(manifest).values())
        changes = changed_settings(published, self._settings) if published else []
        return Summary(
            output.folder, manifest, rejected, converted, seconds, dict(self._clock.seconds), superseded, changes
        )

    def _split(self, preprocessor: Preprocessor, sources: list[Source], earlier: Cuts) -> tuple[list[Source], Cuts]:
        rules = self._settings.splits if sources else None
        if parts := preprocessor.cut(sources, rules, earlier):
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

    def _check_losses(self, rejected: list[Rejection], accepted: int, notes: Counter[str]) -> None:
        listing = list_rejected(self._output.folder, rejected)
        if not accepted:
            causes = [*(f"{note}: {count:,}" for note, count in notes.items()), *[listing] * bool(rejected)]
            raise DataError("\n".join(["no example could be used, so nothing was published.", *causes]))
        share = len(rejected) / (accepted + len(rejected))
        limit = self._settings.max_rejected
        if share > limit:
            raise DataError(
                f"{share:.1%} of the examples were rejected, more than `max_rejected` ({limit * 100:g}%), so the "
                f"dataset was not published.\n{listing}\nMend the files, or accept the loss with "
                f"--set preprocess.max_rejected={math.ceil(share * 100)}% (or that key in the config). "
                f"The {accepted:,} good examples are in shards and will not be converted again."
            )
