"""For each installed backend: the rate to the GPU beside a plain pinned copy, and what feeding adds to a step."""

import argparse
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline
from gpu_frameworks import FRAMEWORKS, Framework
from rounds import WARM_UP_BATCHES, add_round_options, alternate, consume, discard_prefetched, endless
from tables import print_rounds

_MODULES = {"torch": "torch", "jax": "jax", "tf": "tensorflow", "dali": "nvidia.dali"}
_VOLUMES = 8
_ROWS = 16


def installed(backend: str) -> bool:
    module = _MODULES[backend]
    return bool(importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module))


def prepare(folder: Path, patch: int) -> None:
    (folder / "volumes").mkdir()
    for number in range(_VOLUMES):
        voxels = np.random.default_rng(number).integers(0, 256, (2 * patch,) * 3, np.uint8)
        np.save(folder / f"volumes/{number}.npy", voxels)
    for dtype in ("float32", "uint8"):
        preprocess = {"source": folder / "volumes", "volume": {"dtype": dtype}}
        feedline.DatasetBuilder({"dataset": folder / dtype, "preprocess": preprocess}).prepare()


def patches(arguments: argparse.Namespace, stored: str) -> feedline.Pipeline:
    patch = {"size": arguments.patch, "per_volume": 100_000}
    settings = {"batch": {"size": _ROWS}, "patch": patch, "prefetch": 8, "device": arguments.device}
    return feedline.DatasetBuilder({"dataset": arguments.folder / stored, "pipeline": settings}).pipeline(world_size=1)


def images(pipeline: feedline.Pipeline, backend: str, consumer: str) -> Iterator[Any]:
    batches = getattr(pipeline, f"as_{backend}")(**({"to": consumer} if backend == "dali" else {}))
    return (batch["image"] for batch in endless(batches))


def batches_per_second(batches: Iterator[Any], seconds: float) -> float:
    discard_prefetched(batches)
    count, elapsed = consume(batches, seconds, WARM_UP_BATCHES, lambda _: 1)
    rate = count / elapsed
    time.sleep(min(WARM_UP_BATCHES / rate, seconds))  # Its threads refill their queue now, not while another is timed.
    return rate


def rates_in_rounds(contenders: dict[str, Iterator[Any]], arguments: argparse.Namespace) -> dict[str, list[float]]:
    """The contenders share one process, since they must share the GPU's context."""
    return alternate(contenders, lambda name: batches_per_second(contenders[name], arguments.seconds), arguments.rounds)


def compare_rates(
    framework: Framework, fed: dict[str, Iterator[Any]], host: Any, arguments: argparse.Namespace
) -> None:
    image = next(host)
    contenders = {
        "plain copy": map(framework.copy, itertools.repeat(framework.pin(image))),
        **fed,
        "the host's queue alone": host,
    }
    rates = {
        name: np.multiply(each, image.nbytes / 1e9) for name, each in rates_in_rounds(contenders, arguments).items()
    }
    unit = f"GB of float32 per second, {image.nbytes / 1e6:.0f} MB a batch"
    print_rounds(unit, rates, [(name, "plain copy") for name in fed])


def compare_steps(
    framework: Framework, fed: dict[str, Iterator[Any]], host: Any, arguments: argparse.Namespace
) -> None:
    width = 256 if arguments.device == "cpu" else 4096
    matrix = framework.copy(np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(np.float32))
    resident = itertools.repeat(framework.copy(next(host)))

    def steps(batches: Iterator[Any], repeats: int) -> Iterator[Any]:
        return (framework.step(image, matrix, repeats) for image in batches)

    repeats = max(round(arguments.step_ms / 1000 * 8 * batches_per_second(steps(resident, 8), arguments.seconds)), 1)
    sources = {"already on the device": resident, **fed, "synchronous copy": map(framework.copy, host)}
    rates = rates_in_rounds({name: steps(batches, repeats) for name, batches in sources.items()}, arguments)
    times = {name: np.divide(1000, each) for name, each in rates.items()}
    print_rounds("ms per step", times, [(name, "already on the device") for name in list(sources)[1:]])


def measure(backend: str, arguments: argparse.Namespace) -> None:
    consumer = next(filter(installed, FRAMEWORKS), None) if backend == "dali" else backend
    if consumer is None:
        raise feedline.SetupError("DALI needs a framework to run the step: pip install 'feedline[torch]'")
    fed = {
        "feedline": images(patches(arguments, "float32"), backend, consumer),
        "feedline, stored as uint8": images(patches(arguments, "uint8"), backend, consumer),
    }
    host = (batch["image"] for batch in endless(patches(arguments, "float32")))
    framework = FRAMEWORKS[consumer](arguments.device == "gpu")
    print(f"\n== as_{backend}, with {framework.name}")
    compare_rates(framework, fed, host, arguments)
    compare_steps(framework, fed, host, arguments)


def main(arguments: argparse.Namespace) -> int:
    backends = [arguments.backend] if arguments.backend else list(filter(installed, _MODULES))
    if not backends:
        raise feedline.SetupError("no backend is installed; install one, such as: pip install 'feedline[torch]'")
    with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as folder:
        prepare(Path(folder), arguments.patch)
        # A process each, since frameworks do not share a GPU's memory well.
        command = [sys.executable, *sys.argv, "--folder", folder, "--backend"]
        statuses = [subprocess.run([*command, backend], check=False).returncode for backend in backends]
    return max(map(abs, statuses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=list(_MODULES), help="only this one")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu only checks that the script runs")
    parser.add_argument("--patch", type=int, default=64, help=f"edge of the {_ROWS} patches in a batch (default: 64)")
    parser.add_argument("--step-ms", type=float, default=20, help="about how long a step takes (default: 20)")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    add_round_options(parser)
    given = parser.parse_args()
    with feedline.plain_errors():
        if given.folder:
            measure(given.backend, given)
        else:
            sys.exit(main(given))
