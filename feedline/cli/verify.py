"""`feedline verify`"""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, config_of, report
from feedline.errors import DataError, os_errors_explained
from feedline.utils.formatting import byte_size, counted, join_lines

AddChecksums = Annotated[
    bool, typer.Option("--add-checksums", help="If all files are intact, add the checksums that an older index lacks.")
]


def verify(target: DatasetOrConfig, as_json: AsJson = False, add_checksums: AddChecksums = False) -> None:
    """Check every file of a dataset against its checksum."""
    from concurrent.futures import ThreadPoolExecutor

    from feedline.preprocess.execution.locks import locked
    from feedline.preprocess.output import checksums
    from feedline.preprocess.output.folder import Output
    from feedline.store.manifest import read_manifest

    config = config_of(target)
    folder = config.dataset
    files = read_manifest(folder).files()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda file: file.fault(folder, checksum=True), files)
        faults = {file.name: fault for file, fault in zip(files, results, strict=True) if fault}
    output = Output(folder, config.storage)
    marked = output.mark_damaged(faults)
    if isinstance(folder, Path):
        _remove_marks(folder, {file.name for file in files} - faults.keys())
    size = sum(file.bytes for file in files)
    text = f"{folder}: all {counted(len(files), 'file')} are intact ({byte_size(size)})"
    if faults:
        lines = [f"{folder / name} {fault}" for name, fault in faults.items()]
        first = "" if marked else "delete them and "
        advice = f"Copy them again, or {first}run `feedline preprocess`, which rebuilds only those."
        text = join_lines([*lines, f"{len(faults):,} of {counted(len(files), 'file')} failed. {advice}"])
    damaged = [{"path": str(folder / name), "fault": fault} for name, fault in faults.items()]
    result = {"dataset": str(folder), "ok": not faults, "files": len(files), "bytes": size, "damaged": damaged}
    if add_checksums:
        added = False
        if not faults:
            with os_errors_explained(f"write to {folder}", "Check its permissions and the free space."), locked(output):
                added = checksums.add_checksums(output)
            text = join_lines([text, "Its index now has checksums." if added else "Its index has checksums already."])
        result["checksums_added"] = added
    report(result, text, as_json)
    if faults:
        raise typer.Exit(DataError.exit_status)


def _remove_marks(folder: Path, intact: set[str]) -> None:
    """Whoever opens a local dataset reads each marked shard in full."""
    from feedline.store.opening import DAMAGE_MARKS

    with contextlib.suppress(OSError):
        for mark in (folder / DAMAGE_MARKS).iterdir():
            if mark.name in intact:
                mark.unlink()
