"""The `feedline` command. Each command imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer

import feedline
from feedline.cli.bench import bench
from feedline.cli.demo import demo
from feedline.cli.doctor import DoctorCommand, doctor
from feedline.cli.inspect import inspect
from feedline.cli.preprocess import preprocess
from feedline.cli.report import report
from feedline.cli.selftest import selftest
from feedline.cli.verify import verify
from feedline.errors import plain_errors

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, selftest, preprocess, inspect, verify, bench, report):
    app.command()(command)
app.command(cls=DoctorCommand)(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"feedline {feedline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Keep a GPU fed, and find out why training is slow."""


def main() -> None:
    with plain_errors():
        app(prog_name="feedline")
