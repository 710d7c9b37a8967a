"""Scores `feedline doctor` on the scripts in doctor_cases/, each with one planted cause and a repaired twin.

The line that a finding must name ends in `# cause: CODE`. With `, same fix` after that, the twin applies the very fix
that the doctor tries, so the doctor's gain is compared with the gain of running both scripts by hand.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tables import markdown_table

CASES = Path(__file__).resolve().parent / "doctor_cases"
MAX_SECONDS = 60
GAIN_TOLERANCE = 0.25
_TIMEOUT_SECONDS = 300
_MARK = re.compile(r"# cause: ([a-z-]+)(, same fix)?$")


class Case(NamedTuple):
    path: Path
    code: str
    line: int
    same_fix: bool


class Outcome(NamedTuple):
    stdout: str
    error: str | None
    seconds: float
    saved: list[str]


@dataclass
class Run:
    seconds: float
    diagnosis: dict[str, Any] | None
    misses: list[str]


@dataclass
class Results:
    script: list[Run] = field(default_factory=list)
    twin: list[Run] = field(default_factory=list)
    script_ms: list[float] = field(default_factory=list)
    """The steady step of each run by hand."""
    twin_ms: list[float] = field(default_factory=list)
    hand_errors: list[str] = field(default_factory=list)


def read_case(path: Path) -> Case:
    lines = enumerate(path.read_text().splitlines(), 1)
    marks = [(number, mark) for number, line in lines if (mark := _MARK.search(line))]
    if len(marks) != 1:
        sys.exit(f"{path} must have one line that ends in `# cause: CODE`, and has {len(marks)}")
    number, mark = marks[0]
    return Case(path, mark[1], number, bool(mark[2]))


def run_python(*arguments: str | Path, repaired: bool) -> Outcome:
    """Runs Python in an empty folder. Folders that it makes there do not count as saved, but files do."""
    command = [sys.executable, *map(str, arguments), *(["--repaired"] if repaired else [])]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TMPDIR": scratch},  # A script that is stopped leaves its temporary files.
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
            last_line = stderr.strip().rpartition("\n")[2]
            error = f"exit status {process.returncode}: {last_line}" if process.returncode else None
        except subprocess.TimeoutExpired:
            stdout = ""
            error = f"still running after {_TIMEOUT_SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its workers would slow the next run.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        saved = sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
        return Outcome(stdout, error, time.perf_counter() - started, saved)


def diagnose(case: Case, *, repaired: bool) -> Run:
    outcome = run_python("-m", "feedline", "doctor", "--json", case.path, repaired=repaired)
    misses = [f"saved {', '.join(outcome.saved)}"] if outcome.saved else []
    if outcome.seconds > MAX_SECONDS:
        misses.append(f"took over {MAX_SECONDS} s")
    if outcome.error:
        return Run(outcome.seconds, None, [outcome.error, *misses])
    try:
        diagnosis = json.loads(outcome.stdout)
    except json.JSONDecodeError:
        return Run(outcome.seconds, None, [f"stdout is not JSON: {outcome.stdout[:80]!r}", *misses])
    found = [(finding["code"], finding["where"]) for finding in diagnosis["findings"]]
    expected = [] if repaired else [(case.code, f"{case.path}:{case.line}")]
    if found[:1] != expected:
        misses.insert(0, f"expected {_named(expected)}, found {_named(found)}")
    return Run(outcome.seconds, diagnosis, misses)


def time_by_hand(case: Case, results: Results, *, repaired: bool) -> str:
    """Adds the steady step that the script prints on its last line, and returns what to show of it."""
    outcome = run_python(case.path, repaired=repaired)
    if match := re.search(r"([\d.]+) ms a step\s*\Z", outcome.stdout):
        (results.twin_ms if repaired else results.script_ms).append(float(match[1]))
        return match[0].strip()
    results.hand_errors.append(outcome.error or "the last line gives no time")
    return f"MISS: {results.hand_errors[-1]}"


def doctor_gain(case: Case, results: Results) -> float | None:
    firsts = [finding for run in results.script if run.diagnosis for finding in run.diagnosis["findings"][:1]]
    gains = [finding["gain"] for finding in firsts if finding["code"] == case.code and finding["gain_measured"]]
    return statistics.median(gains) if gains else None


def hand_gain(results: Results) -> float | None:
    if not (results.script_ms and results.twin_ms):
        return None
    return statistics.median(results.script_ms) / statistics.median(results.twin_ms)


def gain_miss(case: Case, results: Results) -> str | None:
    if results.hand_errors:
        return "failed by hand"
    if not case.same_fix or not results.script:
        return None
    measured = doctor_gain(case, results)
    if measured is None:
        return "no measured gain"
    by_hand = hand_gain(results)
    return "gains differ" if by_hand and abs(by_hand / measured - 1) > GAIN_TOLERANCE else None


def passed(case: Case, results: Results) -> bool:
    return not gain_miss(case, results) and not any(run.misses for run in results.script + results.twin)


def summary(scores: dict[Case, Results]) -> str:
    header = ["case", "cause", "right", "twin clean", "longest, s", "doctor's gain", "gain by hand", "result"]
    rows = []
    for case, results in scores.items():
        right = [f"{sum(not run.misses for run in runs)}/{len(runs)}" for runs in (results.script, results.twin)]
        longest = max((run.seconds for run in results.script + results.twin), default=0)
        gains = [f"{gain:.2f}" if gain else "-" for gain in (doctor_gain(case, results), hand_gain(results))]
        result = "ok" if passed(case, results) else gain_miss(case, results) or "miss"
        rows.append([case.path.stem, f"`{case.code}`", *right, f"{longest:.0f}", *gains, result])
    return markdown_table(header, rows)


def _named(findings: Sequence[tuple[str, str | None]]) -> str:
    return ", ".join(f"{code} at {where}" for code, where in findings) or "no finding"


def main() -> None:
    paths = {path.stem: path for path in sorted(CASES.glob("*.py"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(paths)}")
    parser.add_argument("--runs", type=int, default=5, help="diagnoses of each script and of its twin")
    parser.add_argument("--hand-runs", type=int, default=3, help="plain runs of each `same fix` script and its twin")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every diagnosis in this file")
    args = parser.parse_args()
    names = [Path(name).stem for name in args.cases] or list(paths)
    if unknown := [name for name in names if name not in paths]:
        parser.error(f"no such case: {', '.join(unknown)}")
    scores = {read_case(paths[name]): Results() for name in names}

    def report(kind: str, number: int, case: Case, repaired: bool, text: str) -> None:
        print(f"{kind} {number}, {case.path.stem}{' --repaired' if repaired else ''}: {text}", flush=True)
        if args.json:
            content = {each.path.stem: asdict(results) for each, results in scores.items()}
            args.json.write_text(json.dumps(content, indent=1))

    # Runs are outermost, so that a spell of load does not fall on every run of one case.
    for number in range(1, max(args.runs, args.hand_runs) + 1):
        for case, results in scores.items():
            for repaired in (False, True) if number <= args.runs else ():
                run = diagnose(case, repaired=repaired)
                (results.twin if repaired else results.script).append(run)
                verdict = f"MISS: {'; '.join(run.misses)}" if run.misses else "ok"
                report("run", number, case, repaired, f"{run.seconds:.0f} s, {verdict}")
            for repaired in (False, True) if case.same_fix and number <= args.hand_runs else ():
                report("by hand", number, case, repaired, time_by_hand(case, results, repaired=repaired))

    print(f"\n{summary(scores)}")
    sys.exit(0 if all(passed(case, results) for case, results in scores.items()) else 1)


if __name__ == "__main__":
    main()
