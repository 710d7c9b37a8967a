"""Compares feedline with its peers, and with the bare machine, in one run. Linux only; see docs/benchmarks.md."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import feedline
from comparisons import report
from comparisons.catalogue import COMPARISONS
from comparisons.facts import FACTS
from comparisons.inputs import Inputs
from comparisons.turns import compare
from corpus import add_corpus_options
from feedline.errors import require_extra

# The extra that each peer comes with, and its module.
_PEERS: dict[str, tuple[str, str]] = {
    f"with_{name}": ("benchmarks", name) for name in ("cpprb", "grain", "lhotse", "monai")
} | {
    "with_dali": ("dali", "nvidia.dali"),
    "with_keras": ("tensorflow", "tensorflow"),
    "with_tfdata": ("tensorflow", "tensorflow"),
}


def main(arguments: argparse.Namespace, folder: Path) -> None:
    names = arguments.names or [*COMPARISONS, *FACTS]
    chosen = [COMPARISONS[name].only(arguments.sides) for name in names if name in COMPARISONS]
    for peer in _PEERS.keys() & {side.module for comparison in chosen for side in comparison.sides}:
        extra, module = _PEERS[peer]
        require_extra(extra, module, "this comparison")
    if arguments.chart:
        require_extra("benchmarks", "matplotlib", "--chart")
    inputs = Inputs(folder.resolve(), arguments.librispeech, arguments.hours, arguments.volumes)
    results = []
    for comparison in chosen:
        results.append(compare(comparison, inputs, arguments.rounds, arguments.seconds))
        print(report.as_markdown(results[-1]), flush=True)
    for name in names:
        if name in FACTS:
            print(FACTS[name](inputs), end="\n\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(list(map(report.as_dict, results)), indent=1))
    if arguments.chart:
        from comparisons.chart import draw

        draw(results, arguments.chart)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*COMPARISONS, *FACTS]
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    add_corpus_options(parser)
    parser.add_argument("--volumes", type=int, default=40, help="to cut patches and frames from (default: 40)")
    parser.add_argument("--rounds", type=int, default=9, help="turns of each side; jobs get a third (default: 9)")
    parser.add_argument("--seconds", type=float, default=1, help="least length of a turn (default: 1)")
    parser.add_argument("--sides", default="", help="only those whose name matches this regular expression")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the data and the best tunings for the next run")
    parser.add_argument("--json", type=Path, help="write every turn's figures here")
    parser.add_argument("--chart", type=Path, help="draw the medians into this SVG or PNG file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no comparison {unknown[0]!r}; choose from {', '.join(known)}")
    return arguments


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    given = parse()
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        main(given, (given.keep or Path(scratch)) / f"{given.hours:g}-hours-{given.volumes}-volumes")
