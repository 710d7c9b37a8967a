"""`feedline bench`"""

import enum
import math
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, Overrides, names_config, report
from feedline.wording import byte_size


class Backend(enum.StrEnum):
    numpy = "numpy"
    tf = "tf"
    dali = "dali"
    torch = "torch"
    jax = "jax"


def bench(
    target: DatasetOrConfig,
    backend: Annotated[
        Backend | None, typer.Option(help="Instead of the config's `pipeline.backend`, or numpy.")
    ] = None,
    step_ms: Annotated[float, typer.Option(min=0, max=3.6e6, help="Pretend that a training step takes this long.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="How long to run.")] = 3,
    split: Annotated[str, typer.Option(help="The split to read.")] = "train",
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure how fast a pipeline delivers batches, with no model."""
    from feedline.builder import DatasetBuilder
    from feedline.metrics.stats import STEPS_BEFORE_VERDICT

    builder = DatasetBuilder(target if names_config(target) else {"dataset": target}, overrides=overrides or ())
    builder.prepare()
    backend = backend or Backend(builder.config["pipeline"]["backend"] or "numpy")
    with builder.pipeline(split) as pipeline:
        batches = _endless(pipeline if backend is Backend.numpy else getattr(pipeline, f"as_{backend}")())
        next(batches)  # Start-up is not part of the rate.
        steps, size, weights = 0, 0, []
        started = time.perf_counter()
        while steps < STEPS_BEFORE_VERDICT or time.perf_counter() - started < seconds:
            if step_ms:
                time.sleep(step_ms / 1000)
            batch = next(batches)
            steps += 1
            size += sum(map(_bytes_of, batch.values()))
            weights.append(batch["weight"])  # Summed later, since reading from a GPU would wait for it.
        elapsed = time.perf_counter() - started
        stats = pipeline.stats()

    examples = sum(map(_total, weights))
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


def _bytes_of(tensor: Any) -> int:
    if hasattr(tensor, "nbytes"):
        return int(tensor.nbytes)
    if hasattr(tensor, "as_cpu"):  # DALI
        interface = getattr(tensor, "__cuda_array_interface__", None) or tensor.__array_interface__
        return int(math.prod(interface["shape"]) * int(interface["typestr"][2:]))
    return int(math.prod(tensor.shape) * tensor.dtype.size)


def _total(tensor: Any) -> float:
    import numpy as np

    on_host = tensor.as_cpu() if hasattr(tensor, "as_cpu") else tensor.tolist() if hasattr(tensor, "tolist") else tensor
    return float(np.sum(np.asarray(on_host)))


def _endless(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch
