"""Reads the format conversions that Kaldi's recipes write as shell commands. No command is ever run."""

import re
import shlex
from collections.abc import Callable
from pathlib import PurePath

_SHELL_SYNTAX = re.compile(r"[|;&<>`$]")
_FLAC_SWITCHES = re.compile(r"-[cdsf]+|--(decode|stdout|silent|totally-silent|force)")
_SOX_OPTIONS = ("-t", "--type", "-r", "--rate", "-b", "--bits", "-c", "--channels", "-e", "--encoding")
_SOX_SWITCHES = re.compile(r"-[qRDLs2]|-V\d?|-(t\w+|[rb]\d+k?|c1|es\w*)")


def read_pipe(command: str) -> tuple[str, int | None] | None:
    """The file that the command converts and the channel that it picks, or None if it does anything more."""
    if _SHELL_SYNTAX.search(command):
        return None
    try:
        program, *arguments = shlex.split(command)
        files, channel = _PROGRAMS[PurePath(program).name](arguments)
    except (ValueError, KeyError, IndexError):
        return None
    return (files[0], channel) if len(files) == 1 and not files[0].startswith("-") else None


def _sph2pipe(arguments: list[str]) -> tuple[list[str], int | None]:
    files = []
    channel = None
    while arguments:
        word = arguments.pop(0)
        if word == "-c":
            channel = {"1": 0, "2": 1}[arguments.pop(0)]
        elif word == "-f":
            arguments.pop(0)
        elif word != "-p":
            files.append(word)
    return files, channel


def _sox(arguments: list[str]) -> tuple[list[str], int | None]:
    """Options before the file would say how to read it, and those after it only what to write."""
    output = arguments.index("-")
    words = arguments[:output]
    effects = " ".join(arguments[output + 1 :])
    files = list[str]()
    while words:
        word = words.pop(0)
        if word in (_SOX_OPTIONS if files else _SOX_OPTIONS[:2]):
            words.pop(0)
        elif not _SOX_SWITCHES.fullmatch(word) or (not files and word[1] in "rbce"):
            files.append(word)
    conversion = re.fullmatch(r"(?:(?:remix ([1-9]\d?)|remix -|channels 1|rate(?: -[vh])? \d+k?)(?: |$))*", effects)
    if not conversion:
        raise ValueError(effects)
    return files, int(conversion[1]) - 1 if conversion[1] else None


_PROGRAMS: dict[str, Callable[[list[str]], tuple[list[str], int | None]]] = {
    "flac": lambda arguments: ([word for word in arguments if not _FLAC_SWITCHES.fullmatch(word)], None),
    "sph2pipe": _sph2pipe,
    "sox": _sox,
    "cat": lambda arguments: (arguments, None),
}
