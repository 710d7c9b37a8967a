"""`feedline report`"""

from pathlib import Path
from typing import Annotated

import typer

from feedline.cli import common
from feedline.errors import ConfigError, os_errors_explained
from feedline.utils.formatting import printable


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder that record() wrote to.")],
    others: Annotated[
        list[Path] | None, typer.Argument(metavar="[MORE]...", help="The same run's folders from other machines.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where the page goes, instead of RUN/report.html.")] = None,
    as_json: common.AsJson = False,
) -> None:
    """Turn a recorded run into one HTML page.

    It shows the verdict, queue depths, waits, stages and padding, and names the slow rank.
    """
    from feedline.metrics.ranks import compare_ranks
    from feedline.metrics.report import report_page
    from feedline.metrics.run import read_run

    logs = read_run(run, *others or ())
    comparisons = compare_ranks(logs)
    out = out or (run.with_suffix(".html") if run.is_file() else run / "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out is {out}, and the report is a web page; give a name that ends in .html")
    with os_errors_explained(f"write {out}", "Give --out another place."):
        out.write_text(report_page(run.resolve().name, logs, comparisons), encoding="utf-8")
    sources = {
        each.name: each.total.to_dict() | {"padding": each.padding, "unreadable_lines": each.unreadable_lines}
        for each in logs
    }
    compared = {rank.name for each in comparisons if len(each.ranks) > 1 for rank in each.ranks}
    lines = [f"{comparison}\n" for comparison in comparisons]
    lines += [f"{printable(each.name)}: {each.total.headline}" for each in logs if each.name not in compared]
    slowest = next((comparison for comparison in comparisons if comparison.slow), None)
    result = {
        "verdict": logs[0].total.verdict,
        "page": str(out),
        "sources": sources,
        "slow_source": slowest and slowest.source,
        "slow_rank": slowest and slowest.slow_rank,
        "slow_stage": slowest and slowest.slow_stage,
        "ranks": {comparison.source: comparison.to_dict() for comparison in comparisons},
    }
    common.report(result, "\n".join([*lines, f"Wrote {out}"]), as_json)
