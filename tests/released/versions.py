"""Which kept folder stands for which version constants."""

import re

from tests.support import ROOT

KEPT = ROOT / "tests/released/kept"
CONSTANTS = {
    "dataset": ["feedline/store/manifest.py:FORMAT_VERSION"],
    "state": ["feedline/plan/state.py:STATE_VERSION", "feedline/plan/plan.py:PLAN_VERSION"],
    "replay": ["feedline/agent/saving.py:REPLAY_VERSION"],
    "run": ["feedline/metrics/recorder.py:RUN_VERSION"],
    "checkpoint": ["feedline/callbacks/checkpoint.py:_FORMAT_VERSION"],
}


def declared():
    """Read from the source's text, which finds new constants too and imports no framework."""
    return {
        f"{path.relative_to(ROOT).as_posix()}:{name}": number
        for package in ("feedline", "preprocess")
        for path in (ROOT / package).rglob("*.py")
        for name, number in re.findall(r"^(\w*VERSION)(?:: .+)? = (\d+)", path.read_text("utf-8"), re.MULTILINE)
    }


def current(what):
    """The folder for what today's code writes."""
    numbers = declared()
    return KEPT / f"{what}-{'.'.join(numbers[constant] for constant in CONSTANTS[what])}"


def kept(what, pattern=None):
    """The folders of all versions, or what matches in them."""
    return sorted(KEPT.glob(f"{what}-*/{pattern}" if pattern else f"{what}-*"))


def short_name(path):
    return path.relative_to(KEPT).as_posix()
