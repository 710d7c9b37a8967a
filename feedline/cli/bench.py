"""`feedline bench`"""

import enum
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, Overrides, names_config, report
from feedline.wording import byte_size


class Backend(enum.StrEnum):
    numpy = "numpy"
    tf = "tf"


def bench(
    target: DatasetOrConfig,
    backend: Annotated[Backend, typer.Option(help="How batches are handed over.")] = Backend.numpy,
    step_ms: Annotated[float, typer.Option(min=0, max=3.6e6, help="Pretend that a training step takes this long.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="How long to run.")] = 3,
    split: Annotated[str, typer.Option(help="The split to read.")] = "train",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure how fast a pipeline delivers batches, with no model."""
    import numpy as np

    from feedline.builder import DatasetBuilder
    from feedline.metrics.stats import STEPS_BEFORE_VERDICT

    builder = DatasetBuilder(target if names_config(target) else {"dataset": target}, overrides=overrides or ())
    builder.prepare()
    with builder.pipeline(split) as pipeline:
        batches = _endless(pipeline.as_tf() if backend is Backend.tf else pipeline)
        next(batches)  # Start-up is not part of the rate.
        steps = examples = size = 0
        started = time.perf_counter()
        while steps < STEPS_BEFORE_VERDICT or time.perf_counter() - started < seconds:
            if step_ms:
                time.sleep(step_ms / 1000)
            arrays = {key: np.asarray(memoryview(value)) for key, value in next(batches).items()}
            steps += 1
            examples += int(np.count_nonzero(arrays["weight"]))
            size += sum(array.nbytes for array in arrays.values())
        elapsed = time.perf_counter() - started
        stats = pipeline.stats()

    rates = {
        "batches_per_second": steps / elapsed,
        "examples_per_second": examples / elapsed,
        "bytes_per_second": size / elapsed,
    }
    text = (
        f"{steps / elapsed:,.1f} batches, {examples / elapsed:,.0f} examples and {byte_size(size / elapsed)} a second "
        f"through {backend}\n\n{stats}"
    )
    if not step_ms:
        text += "\n\nWith no step to hide behind, the consumer always waits. Pass --step-ms to test a real step time."
    report({"backend": backend, "step_ms": step_ms, **rates, **stats.to_dict()}, text, as_json)


def _endless(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch
