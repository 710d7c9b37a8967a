"""Compares feedline with other libraries, or with another checkout of itself. Linux only; see docs/benchmarks.md."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import feedline
from comparisons import baseline, report
from comparisons.definitions import THIS_CHECKOUT, Comparison
from comparisons.inputs import Inputs
from comparisons.measure import measure
from comparisons.standalone import STANDALONE
from comparisons.suite import COMPARISONS
from corpus import add_corpus_options
from feedline.errors import require_extra
from rounds import add_round_options

# For each module of contenders: the extra that installs its library, and that library's module.
_REQUIREMENTS = {
    "with_cpprb": ("benchmarks", "cpprb"),
    "with_dali": ("dali", "nvidia.dali"),
    "with_grain": ("benchmarks", "grain"),
    "with_keras": ("tensorflow", "tensorflow"),
    "with_lhotse": ("benchmarks", "lhotse"),
    "with_monai": ("benchmarks", "monai"),
    "with_tfdata": ("tensorflow", "tensorflow"),
}


def chosen_comparisons(arguments: argparse.Namespace) -> list[Comparison]:
    chosen = []
    for name in arguments.names:
        if name in COMPARISONS:
            comparison = COMPARISONS[name].only(arguments.contenders)
            contenders = [each for each in comparison.contenders if each.is_feedline or not arguments.baseline]
            if contenders:
                chosen.append(replace(comparison, contenders=contenders))
    if not chosen and not STANDALONE.keys() & arguments.names:
        raise feedline.ConfigError(f"no contender matches {arguments.contenders!r}; docs/benchmarks.md has their names")
    return chosen


def rounds_for(comparison: Comparison, arguments: argparse.Namespace) -> int:
    return int(arguments.job_rounds if comparison.times == "jobs" else arguments.rounds)


def compare_with_libraries(arguments: argparse.Namespace, inputs: Inputs) -> None:
    chosen = chosen_comparisons(arguments)
    for module in _REQUIREMENTS.keys() & {each.module for comparison in chosen for each in comparison.contenders}:
        require_extra(*_REQUIREMENTS[module], "this comparison")
    needs_nnunet = {"nnunet-waiting", "nnunet-sizes"} & set(arguments.names) or any(
        each.module == "with_nnunet" for comparison in chosen for each in comparison.contenders
    )
    if needs_nnunet and not importlib.util.find_spec("nnunetv2"):
        raise feedline.SetupError("this comparison needs nnU-Net. Run scripts/dev/install_nnunet.sh.")
    if arguments.chart:
        require_extra("benchmarks", "matplotlib", "--chart")
    results = []
    for comparison in chosen:
        results.append(measure(comparison, inputs, rounds_for(comparison, arguments), arguments.seconds))
        print(report.as_markdown(results[-1]), flush=True)
    for name in arguments.names:
        if name in STANDALONE:
            print(STANDALONE[name](inputs), end="\n\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(list(map(report.as_dict, results)), indent=1))
    if arguments.chart:
        from comparisons.chart import draw

        draw(results, arguments.chart)


def compare_with_baseline(arguments: argparse.Namespace, inputs: Inputs) -> None:
    checkout = arguments.baseline.resolve()
    print(f"This checkout is {THIS_CHECKOUT}, and the baseline is {checkout}.\n", flush=True)
    pairs = []
    for comparison in chosen_comparisons(arguments):
        table = baseline.measure_pairs(
            comparison, checkout, inputs, rounds_for(comparison, arguments), arguments.seconds
        )
        print(baseline.as_markdown(table), flush=True)
        pairs += table
    if arguments.json:
        arguments.json.write_text(json.dumps(list(map(baseline.as_dict, pairs)), indent=1))
    slower = [f"{pair.comparison.title} ({pair.name})" for pair in pairs if pair.is_slower]
    print(f"Slower than the baseline's slowest round: {'; '.join(slower) or 'none'}.")
    if slower:
        sys.exit(1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*COMPARISONS, *STANDALONE])} (default: all)")
    add_corpus_options(parser)
    parser.add_argument("--volumes", type=int, default=40, help="how many volumes to generate (default: 40)")
    add_round_options(parser)
    parser.add_argument("--job-rounds", type=int, default=3, help="the rounds of a preprocessing job (default: 3)")
    parser.add_argument("--contenders", default="", help="only those whose name matches this regular expression")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs and fastest settings for later runs")
    parser.add_argument("--json", type=Path, help="write the figures of every round here")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--chart", type=Path, help="draw the medians into this SVG or PNG file")
    either.add_argument(
        "--baseline",
        type=Path,
        metavar="CHECKOUT",
        help="compare with this other checkout of feedline instead, and exit with status 1 if anything is slower",
    )
    arguments = parser.parse_args()
    known = list(COMPARISONS) if arguments.baseline else [*COMPARISONS, *STANDALONE]
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no comparison {unknown[0]!r}; choose from {', '.join(known)}")
    if min(arguments.rounds, arguments.job_rounds) < 1:
        parser.error("--rounds and --job-rounds must be at least 1")
    if arguments.baseline and not (arguments.baseline / "feedline/__init__.py").is_file():
        parser.error(f"{arguments.baseline} has no feedline/__init__.py; give --baseline the root of a checkout")
    arguments.names = arguments.names or known
    return arguments


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    arguments = parse_arguments()
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        folder = (arguments.keep or Path(scratch)) / f"{arguments.hours:g}-hours-{arguments.volumes}-volumes"
        inputs = Inputs(folder.resolve(), arguments.librispeech.resolve(), arguments.hours, arguments.volumes)
        if arguments.baseline:
            compare_with_baseline(arguments, inputs)
        else:
            compare_with_libraries(arguments, inputs)


if __name__ == "__main__":
    main()
