"""The figures of nnU-Net's recipe that are no rates: waiting beside a step, size on disk, and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import feedline
from comparisons import with_feedline
from comparisons.inputs import RECIPE_PATCH, RESAMPLED_MM, Inputs
from tables import markdown_table

_STEP_SECONDS = 0.13
_STEPS = 150
_WARM_UP_STEPS = 12
_PEAK_MEMORY = """
import itertools, json, re, sys, feedline
pipeline = feedline.DatasetBuilder(json.loads(sys.argv[1])).pipeline(world_size=1)
for batch in itertools.islice(pipeline, 200):
    pass
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def waiting(inputs: Inputs) -> str:
    """The step sleeps, as a host does while its GPU works."""
    from comparisons import with_nnunet

    contenders = {
        "feedline": with_feedline.recipe(inputs),
        "feedline, compressed": with_feedline.recipe(inputs, compress=True),
        "feedline, compressed, resampled": with_feedline.recipe(inputs, compress=True, resampled=True),
        "nnU-Net, 2 processes": with_nnunet.recipe(inputs, processes=2),
    }
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])  # Threads and processes that start later inherit this.
    try:
        rows = [(name, f"{_waiting_fraction(variants['']()):.1%}") for name, variants in contenders.items()]
    finally:
        os.sched_setaffinity(0, cores)
    header = ("contender", f"waiting, beside {_STEPS} steps of {_STEP_SECONDS * 1000:.0f} ms")
    return "## Waiting for nnU-Net's recipe\n\n" + markdown_table(header, rows)


def _waiting_fraction(stream: Iterable[Any]) -> float:
    waited = 0.0
    batches = iter(stream)
    for step in range(-_WARM_UP_STEPS, _STEPS):
        asked = time.perf_counter()
        next(batches)
        waited += (time.perf_counter() - asked) * (step >= 0)
        time.sleep(_STEP_SECONDS)
    return waited / (waited + _STEPS * _STEP_SECONDS)


def sizes(inputs: Inputs) -> str:
    """Shards beside .b2nd files, and in brackets each whole folder, which also has the samples of the foreground."""
    from comparisons import with_nnunet

    sources = {
        "heads": (inputs.head_files(), {}, RECIPE_PATCH),
        "heads, resampled": (inputs.head_files(), {"spacing": RESAMPLED_MM}, RECIPE_PATCH),
    }
    if (hippocampus := inputs.librispeech.parent / "hippocampus").is_dir():
        sources["hippocampus"] = (hippocampus, {}, 40)
        sources["hippocampus, resampled"] = (hippocampus, {"spacing": RESAMPLED_MM}, 40)
    rows = []
    for name, (source, settings, patch) in sources.items():
        with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
            folders = [Path(scratch, each) for each in ("plain", "compressed", "nnunet")]
            for folder, compress in zip(folders, (False, True), strict=False):
                volume = {"intensity": "zscore", "compress": compress, **settings}
                config = {"dataset": folder, "preprocess": {"source": source, "volume": volume}}
                dataset = feedline.DatasetBuilder(config).prepare()
            with_nnunet.store(dataset, folders[2], [patch] * 3)
            patterns = ("*.nii.gz", "*.arrow", "*.arrow", "*.b2nd")
            found = [_megabytes(*each) for each in zip([source, *folders], patterns, strict=True)]
            cells = [
                f"{size:,.1f} ({_megabytes(folder, '*'):,.1f})" for size, folder in zip(found[1:], folders, strict=True)
            ]
        rows.append((name, f"{found[0]:,.1f}", *cells, f"{found[2] / found[3]:.2f}"))
    header = ("MB", "source", "feedline", "feedline, compressed", "nnU-Net", "compressed / nnU-Net")
    return "## Volumes on disk\n\n" + markdown_table(header, rows)


def _megabytes(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file()) / 1e6


def memory(inputs: Inputs) -> str:
    """The peak resident memory of a process that takes 200 batches from compressed shards, mapped files included."""
    rows = []
    for count in (max(inputs.volume_count // 8, 1), inputs.volume_count):
        fewer = replace(inputs, folder=inputs.folder / f"{count}-heads", volume_count=count)
        settings = json.dumps((inputs if count == inputs.volume_count else fewer).heads(compress=True).config)
        kilobytes = int(subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, settings]))
        rows.append((str(count), f"{kilobytes * 1024 / 1e6:.0f}"))
    return "## Memory for nnU-Net's recipe\n\n" + markdown_table(("compressed volumes", "peak MB"), rows)
