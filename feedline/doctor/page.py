"""A diagnosis as one HTML page.

A finding's sentences quote the user's names and errors, so nothing in them counts as markup, not even a backtick.
"""

import os
import tempfile
from pathlib import Path

from feedline.doctor.findings import Diagnosis, Finding, cost_text, gain_text, headline, skipped_by_reason, times
from feedline.errors import ConfigError, os_errors_explained
from feedline.metrics.markup import HEADINGS, columns, note, page, text

_WAY_OUT = "Give --html another place."


def check_destination(path: Path, script: str) -> None:
    """Refuse a page that could not be written, before the script takes its time. This changes no file."""
    exists = os.path.exists(path)
    if exists and os.path.exists(script) and path.samefile(script):
        raise ConfigError(f"--html is {path}, which is the script itself. {_WAY_OUT}")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(
            f"--html is {path}, and the result is a web page; give a name that ends in .html. "
            "If the option is the script's own, put it after --."
        )
    if exists and not path.is_file():
        raise ConfigError(f"--html is {path}, which is {'a folder' if path.is_dir() else 'no plain file'}. {_WAY_OUT}")
    with os_errors_explained(f"write {path}", _WAY_OUT):
        try:
            os.close(os.open(path, os.O_WRONLY))
        except FileNotFoundError:
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


def write_page(path: Path, script: str, diagnosis: Diagnosis) -> None:
    with os_errors_explained(f"write {path}", _WAY_OUT):
        path.write_text(diagnosis_page(script, diagnosis), encoding="utf-8")


def diagnosis_page(script: str, diagnosis: Diagnosis) -> str:
    sections = {
        "Times": _times(diagnosis),
        "Findings": _findings(diagnosis.findings) or "<p>No findings.</p>",
        "On a GPU": _findings(diagnosis.gpu_findings),
        "Where a step goes": _breakdown(diagnosis),
        "Changes tried": _trials(diagnosis),
        "Skipped checks": "".join(
            f"<p><b>{text(', '.join(codes))}:</b> {text(reason)}</p>"
            for reason, codes in skipped_by_reason(diagnosis).items()
        ),
    }
    body = note(f"{script}, measured at {diagnosis.loop}" if diagnosis.loop else script)
    body += "".join(f"<h2>{heading}</h2>{content}" for heading, content in sections.items() if content)
    heading = HEADINGS.get(diagnosis.verdict, "The wait for input is not known")
    return page(script, diagnosis.verdict, heading, [text(headline(diagnosis))], body)


def _times(diagnosis: Diagnosis) -> str:
    longest = max(seconds or 0 for seconds in times(diagnosis).values()) or 1
    rows = [
        (name, "", "not measured") if seconds is None else (name, seconds / longest, f"{1000 * seconds:,.2f}")
        for name, seconds in times(diagnosis).items()
    ]
    return columns(("", "", "ms a batch"), rows)


def _findings(findings: list[Finding]) -> str:
    parts = []
    for number, finding in enumerate(findings, 1):
        parts.append(f"<h3>{number}. {text(finding.code)}</h3>{note(cost_text(finding))}")
        parts.append(f"<p>{text(finding.evidence)}</p>")
        labelled = {"Where": finding.where, "Fix": finding.fix, "Gain": gain_text(finding)}
        parts += [f"<p><b>{label}:</b> {text(content)}</p>" for label, content in labelled.items() if content]
    return "".join(parts)


def _breakdown(diagnosis: Diagnosis) -> str:
    rows = [
        (part.name, part.fraction, _percent(part.fraction), _percent(part.backward_fraction))
        for part in diagnosis.breakdown
    ]
    legend = note("Both figures are fractions of the whole step. The first includes the backward pass.")
    return legend + columns(("part", "", "fraction", "backward"), rows) if rows else ""


def _trials(diagnosis: Diagnosis) -> str:
    rows = [(trial.change, f"{trial.gain:.2f}") for trial in diagnosis.trials]
    legend = note("Each was measured. Below 1, the change made the loop slower.")
    return legend + columns(("change", "times as fast"), rows) if rows else ""


def _percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"
