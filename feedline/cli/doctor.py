"""`feedline doctor`"""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from feedline.cli.common import AsJson, report
from feedline.utils.formatting import printable

_FLAGS = ("--json", "--fit-only", "--help")
# Scripts have options with these names too, so after the script's path they are the script's.
_ONLY_BEFORE_SCRIPT = ("--timeout", "--loop")


class DoctorCommand(TyperCommand):
    """Separates the command's own options from the script and its arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own: list[str] = []
        script: list[str] = []
        words = iter(args)
        for word in words:
            name = word.partition("=")[0]
            if word == "--":
                script += words
            elif name in _FLAGS:
                own.append(word)
            elif name == "--html" or (name in _ONLY_BEFORE_SCRIPT and not script):
                value = [] if "=" in word else list(islice(words, 1))
                if not value and "=" not in word:
                    return super().parse_args(ctx, [word])  # This says that the value is missing.
                own += [word, *value]
            else:
                script.append(word)
        return super().parse_args(ctx, [*own, "--", *script])


def doctor(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A training script, unchanged.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script. All after `--` are its own.")
    ] = None,
    fit_only: Annotated[bool, typer.Option("--fit-only", help="Let predict run, and wait for the first fit.")] = False,
    loop: Annotated[
        str | None,
        typer.Option(
            metavar="[FILE:]LINE", help="Mark the training loop, if the doctor does not find it. Goes before SCRIPT."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The longest time without a step, or 0 for no limit. Goes before SCRIPT. "
            "By default 60 s for an idle script, and 10 minutes for a busy one.",
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as a web page.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say why a training script is slow.

    Runs it up to its training, measures some steps, and stops it before it goes on to save.
    """
    from feedline.doctor.page import check_destination, write_page
    from feedline.doctor.supervisor import diagnose_script

    if html:
        check_destination(html, script)
    diagnosis = diagnose_script(script, arguments or (), fit_only=fit_only, loop=loop, timeout=timeout)
    report(diagnosis.to_dict(), str(diagnosis), as_json)
    if html:
        write_page(html, script, diagnosis)
        print(printable(f"Wrote {html}"), file=sys.stderr)
