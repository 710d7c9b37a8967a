"""`feedline bench`"""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, Overrides, names_config, report
from feedline.utils.formatting import byte_size, duration

if TYPE_CHECKING:
    from feedline.cli.bench_trials import BenchTrial


BackendName = enum.StrEnum("BackendName", ["numpy", "tf", "dali", "torch", "jax"])


def bench(
    target: DatasetOrConfig,
    backend: Annotated[BackendName | None, typer.Option(help="Default: `pipeline.backend`, or else numpy.")] = None,
    step_ms: Annotated[float, typer.Option(min=0, max=3.6e6, help="Pretend that a training step takes this long.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="How long each trial runs.")] = 3,
    split: Annotated[str, typer.Option(help="The split to read.")] = "train",
    record: Annotated[Path | None, typer.Option(help="Write the meters to this folder, for `feedline report`.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure how fast a pipeline delivers batches.

    No model runs. With --step-ms it says whether this machine can feed such a step, and with what settings.
    """
    from feedline.builder import DatasetBuilder
    from feedline.cli.bench_trials import run_trial, suggest

    config = target if names_config(target) else {"dataset": target}
    given = overrides or []
    builder = DatasetBuilder(config, overrides=given)
    builder.prepare()
    name = str(backend or builder.config["pipeline"]["backend"] or "numpy")
    pipeline = builder.pipeline(split)
    current = run_trial(pipeline.record(record) if record else pipeline, name, step_ms, seconds)
    batches, examples, size = current.rates.values()
    result = {"backend": name, "step_ms": step_ms, **current.rates, **current.stats.to_dict()}
    text = f"{batches:,.1f} batches, {examples:,.0f} examples and {byte_size(size)} a second through {name}"
    text += f"\n\n{current.stats}\n\n"
    if not step_ms:
        text += "With no training step to overlap, the loop always waits. Pass --step-ms to test a real step time."
        return report(result, text, as_json)

    def run_with(threads: int, prefetch: int) -> "BenchTrial":
        settings = [*given, f"pipeline.threads={threads}", f"pipeline.prefetch={prefetch}"]
        return run_trial(DatasetBuilder(config, overrides=settings).pipeline(split), name, step_ms, seconds)

    best = suggest(current, step_ms, run_with)
    suggested = {"threads": best.threads, "prefetch": best.prefetch, "wait_fraction": best.stats.wait_fraction}
    report(result | {"can_feed": best.feeds, "suggested": suggested}, text + _answer(current, best, step_ms), as_json)


def _answer(current: "BenchTrial", best: "BenchTrial", step_ms: float) -> str:
    settings = f"`threads: {best.threads}` and `prefetch: {best.prefetch}`"
    if not best.feeds:
        shortest = duration(1 / best.rates["batches_per_second"])
        return f"No: this machine cannot feed a {step_ms:g} ms step. At best, with {settings}, it takes {shortest}."
    answer = f"Yes: this machine can feed a {step_ms:g} ms step"
    if best is current:
        return f"{answer}. Keep {settings}."
    tried = f"{settings} under `pipeline`, which waited {best.stats.wait_fraction:.1%} of the time"
    return f"{answer}. To leave more cores free, set {tried}." if current.feeds else f"{answer}, if you set {tried}."
