"""A run as one HTML page, with no script and nothing to fetch."""

import itertools
import time
from collections.abc import Sequence

from feedline.metrics import charts
from feedline.metrics.markup import HEADINGS, columns, note, page, prose, text
from feedline.metrics.ranks import RANK_COLUMNS, RankComparison
from feedline.metrics.run import SourceLog
from feedline.utils.formatting import counted, duration

_MAX_RANK_SECTIONS = 8
_LOOK_AT_THE_STEP = "Faster input would gain next to nothing. `feedline doctor SCRIPT` looks at the step itself."


def report_page(title: str, logs: Sequence[SourceLog], comparisons: Sequence[RankComparison] = ()) -> str:
    """The first log gives the verdict, and the first comparison the slow rank."""
    total = logs[0].total
    heading = HEADINGS.get(total.verdict, "Too few steps to tell")
    advice = total.advice or (_LOOK_AT_THE_STEP if total.verdict == "compute-bound" else "Record a longer run.")
    summary = [total.headline, advice]
    if comparisons and comparisons[0].slow:
        heading = f"Rank {comparisons[0].slow_rank} waits for its input"
        summary = [comparisons[0].headline, comparisons[0].advice or ""]
    ended = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(max(log.ended for log in logs)))
    left_out = {name for comparison in comparisons for name in _without_section(comparison)}
    parts = [note(f"{title}, recorded until {ended}"), *map(_ranks, comparisons)]
    parts += [_section(log, alone=len(logs) == 1) for log in logs if log.name not in left_out]
    return page(title, total.verdict, heading, map(prose, filter(None, summary)), "".join(parts))


def _ranks(comparison: RankComparison) -> str:
    ranks = zip(comparison.ranks, comparison.rows(), strict=True)
    rows: list[list[str | float]] = [[row[0], rank.wait, *row[1:]] for rank, row in ranks]
    notes = comparison.notes
    if left_out := _without_section(comparison):
        notes.append(
            "The charts below are of the ranks that wait most, and of the one that waits least. "
            f"For another rank's, give feedline report its file, such as {left_out[0]}.jsonl."
        )
    marked = [number for number, rank in enumerate(comparison.ranks) if rank in comparison.slow]
    table = columns((RANK_COLUMNS[0], "", *RANK_COLUMNS[1:]), rows, marked)
    heading = f"<h2>Ranks of {text(comparison.source)}</h2><p>{prose(comparison.headline)}</p>"
    return heading + "".join(map(note, notes)) + table


def _without_section(comparison: RankComparison) -> list[str]:
    return [rank.name for rank in comparison.ranks[_MAX_RANK_SECTIONS - 1 : -1]]


def _section(log: SourceLog, *, alone: bool) -> str:
    total = log.total
    intervals = log.intervals
    ends = list(itertools.accumulate(interval.stats.seconds for interval in intervals))
    parts = [f"<h2>{text(log.name)}</h2>", "" if alone else f"<p>{prose(total.headline)}</p>"]
    if log.unreadable_lines:
        parts.append(note(f"Left out as damaged: {counted(log.unreadable_lines, 'line')}."))

    def add(heading: str, legend: str, content: str) -> None:
        parts.append(f"<h3>{heading}</h3>{note(legend)}{content}")

    def add_chart(heading: str, legend: str, series: dict[str, list[float]], top: float = 0) -> None:
        add(heading, legend, charts.over_time(heading, ends, series, top))

    depths = {}
    for name, queue in total.queues.items():
        label = f"{name}, holds {queue.capacity}{' (estimate)' if queue.estimate else ''}"
        depths[label] = [each.stats.queues[name].mean_depth if name in each.stats.queues else 0 for each in intervals]
    if depths:
        capacity = max(queue.capacity for queue in total.queues.values())
        add_chart("Queue depth", "Batches ready. At zero the model waits.", depths, capacity)
    waits = {
        "mean wait": [1000 * each.waits.mean for each in intervals],
        "longest wait": [1000 * each.waits.longest for each in intervals],
    }
    rest = duration((total.seconds - total.wait_seconds) / max(total.steps, 1))
    add_chart("Wait per step", f"In milliseconds. The rest of a step takes {rest}.", waits)
    stages = total.to_dict()["stages"]
    rows = [(name, stage["share"], f"{stage['ms_per_batch']:,.2f} ms") for name, stage in stages.items()]
    add("Time per stage", "For each batch. Stages on several threads overlap.", charts.bars(rows))
    if (padding := log.padding) is None:
        add("Padding", "Not measured: only a feedline pipeline knows its lengths.", "")
    else:
        rows = [("data", 1 - padding, f"{1 - padding:.1%}"), ("padding", padding, f"{padding:.1%}")]
        add("Padding", "Of an epoch's batches, filler rows included.", charts.bars(rows))
    if gpus := sorted({gpu for interval in intervals for gpu in interval.gpu_seconds}):
        busy = {
            f"GPU {gpu}": [100 * each.gpu_seconds.get(gpu, 0) / each.stats.seconds for each in intervals]
            for gpu in gpus
        }
        add_chart("GPU utilisation", "In percent, as NVML reports it.", busy, 100)
    if log.longest_waits:
        add("Longest waits", "With the first examples of each batch.", _longest_waits(log))
    return "".join(parts)


def _longest_waits(log: SourceLog) -> str:
    rows = []
    for wait in log.longest_waits:
        examples = "".join(
            f"<li><b><bdi>{text(example.get('id', ''))}</bdi></b> <bdi>{text(example.get('text', ''))}</bdi></li>"
            for example in wait.examples
        )
        step = "no batch came" if wait.step is None else f"{wait.step:,}"
        cells = f'<td class="short">{duration(wait.seconds)}</td><td class="short">{step}</td>'
        rows.append(f"<tr>{cells}<td><ul>{examples}</ul></td></tr>")
    return f'<table class="rows"><tr><th>wait</th><th>step</th><th>examples</th></tr>{"".join(rows)}</table>'
