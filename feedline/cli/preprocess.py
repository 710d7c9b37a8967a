"""`feedline preprocess`"""

from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.common import AsJson, Overrides, report
from feedline.errors import ConfigError


def preprocess(
    config: Annotated[Path | None, typer.Argument(help="A YAML config; not needed with --source and --out.")] = None,
    source: Annotated[
        list[Path] | None, typer.Option(help="A corpus folder, manifest, table or archive. Repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The dataset folder to write.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the vocabulary and statistics again.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete files that the dataset no longer uses.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Turn a corpus into shards, or bring them up to date."""
    from feedline.config.load import load_config, read_document
    from feedline.preprocess.job import Job

    if config is None and not overrides and not (source and out):
        raise ConfigError("give a config, or both folders: feedline preprocess --source CORPUS --out DATASET")
    document = read_document(config or {}, overrides or ())
    if source and len(source) > 1:
        document.put("preprocess.source", source, "--source")
    elif source:
        document.put("preprocess.source.path", source[0], "--source")
    if out:
        document.put("dataset", out, "--out")
    summary = Job(load_config(document), workers=workers, refit=refit, prune=prune).run()
    report(summary.to_dict(), str(summary), as_json)
