"""`feedline preprocess`"""

import enum
import re
import tempfile
import uuid
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.common import AsJson, Overrides, report
from feedline.errors import ConfigError

Executor = enum.StrEnum("Executor", ["local", "ray"])


def preprocess(
    config: Annotated[Path | None, typer.Argument(help="A YAML config; not needed with --source and --out.")] = None,
    source: Annotated[list[str] | None, typer.Option(help="A folder, manifest, table or archive. Repeatable.")] = None,
    out: Annotated[str | None, typer.Option(help="The dataset folder or URL to write.")] = None,
    workers: Annotated[int | None, typer.Option(min=0, help="Processes. Default: one per core.")] = None,
    executor: Annotated[Executor, typer.Option(help="Where to convert: here, or on a Ray cluster.")] = Executor.local,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Convert only part I of N; publish nothing.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Publish what the parts have converted.")] = False,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the vocabulary, statistics and spacing again.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete files that the dataset no longer uses.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show how the source is read; write nothing.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Turn source data into shards, or bring them up to date."""
    from feedline.config.load import load_config, read_document
    from feedline.preprocess.job import Job

    options = {"--part": part is not None, "--finish": finish, "--refit": refit, "--prune": prune}
    if dry_run and (clashes := [name for name, is_given in options.items() if is_given]):
        raise ConfigError(f"--dry-run writes nothing, so {clashes[0]} would have no effect; leave one of them out")
    if dry_run and config is None and not out and not any(each.startswith("dataset=") for each in overrides or ()):
        out = str(Path(tempfile.gettempdir(), uuid.uuid4().hex))  # A config needs a dataset. This one is never made.
    if config is None and not overrides and not (source and out):
        raise ConfigError("give a config, or both folders: feedline preprocess --source SOURCE --out DATASET")
    document = read_document(config or {}, overrides or ())
    if source and len(source) > 1:
        document.put("preprocess.source", source, "--source")
    elif source:
        document.put("preprocess.source.path", source[0], "--source")
    if out:
        document.put("dataset", out, "--out")
    job = Job(load_config(document), workers=workers, executor=executor, refit=refit, prune=prune)
    if dry_run:
        with job.dry_run() as result:
            report(result.to_dict(), str(result), as_json)
        if result.refusal:
            raise result.refusal
        return None
    if part is None:
        summary = job.run(only_publish=finish)
        return report(summary.to_dict(), str(summary), as_json)
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", part)
    if not match or int(match[1]) > int(match[2]):
        raise ConfigError(f"--part is {part!r}; write I/N, where I runs from 0 to N-1, or from 1 to N")
    if finish or refit or prune:
        raise ConfigError("a part publishes nothing; give --finish, --refit and --prune to the job after the parts")
    counts = job.run_part(int(match[1]), int(match[2]))
    text = f"part {part}: {counts['converted']:,} converted, {counts['rejected']:,} rejected."
    report(counts, f"{text} After all parts, run --finish.", as_json)
