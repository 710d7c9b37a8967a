"""`feedline doctor`"""

from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.common import AsJson, report


def doctor(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Keras training script, unchanged.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script. All after `--` are its own.")
    ] = None,
    fit_only: Annotated[bool, typer.Option("--fit-only", help="Let predict run, and wait for the first fit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say why a Keras script is slow.

    Runs it up to its first fit or predict, measures that call, and stops before any training.
    """
    from feedline.doctor.script import ScriptRun

    run = ScriptRun(script, lambda found: report(found.to_dict(), str(found), as_json), fit_only=fit_only)
    run.run(arguments or ())
