"""`feedline verify`"""

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, config_of, report
from feedline.errors import DataError
from feedline.utils.formatting import byte_size, counted


def verify(target: DatasetOrConfig, as_json: AsJson = False) -> None:
    """Check every file of a dataset against its checksum."""
    from concurrent.futures import ThreadPoolExecutor

    from feedline.preprocess.output.folder import Output
    from feedline.store.manifest import read_manifest

    config = config_of(target)
    folder = config.dataset
    files = read_manifest(folder).files()
    pool = ThreadPoolExecutor(8)
    try:
        faults = list(pool.map(lambda file: file.fault(folder, checksum=True), files))
    finally:
        pool.shutdown(cancel_futures=True)
    damaged = [
        {"path": str(folder / file.name), "fault": fault} for file, fault in zip(files, faults, strict=True) if fault
    ]

    marked = Output(folder, config.storage).mark_damaged(
        file.name for file, fault in zip(files, faults, strict=True) if fault
    )
    size = sum(file.bytes for file in files)
    text = f"{folder}: all {counted(len(files), 'file')} are intact ({byte_size(size)})"
    if damaged:
        lines = [f"{entry['path']} {entry['fault']}" for entry in damaged]
        first = "" if marked else "delete them and "
        advice = f"Copy them again, or {first}run `feedline preprocess`, which rebuilds only those."
        text = "\n".join([*lines, f"{len(damaged):,} of {counted(len(files), 'file')} failed. {advice}"])
    report(
        {"dataset": str(folder), "ok": not damaged, "files": len(files), "bytes": size, "damaged": damaged},
        text,
        as_json,
    )
    if damaged:
        raise typer.Exit(DataError.exit_status)
