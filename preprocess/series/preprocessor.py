"""Time series as a `Preprocessor`. Tables are read when they are discovered, since the cuts depend on their times."""

import contextlib
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN, Splits
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.output.splits import Cuts
from feedline.preprocess.preprocessor import Converted, Fit, FitInput, Preprocessor
from feedline.preprocess.series.columns import classify_columns
from feedline.preprocess.series.cutting import cut_by_time
from feedline.preprocess.series.files import WHAT_IS_READ, has_rows_of_numbers, is_table, read_tables
from feedline.preprocess.series.future import (
    detach_future,
    filled_to_the_present,
    only_future_columns,
    spelt_as_in,
    with_forecast_split,
)
from feedline.preprocess.series.python_series import python_series
from feedline.preprocess.series.raw_table import RawTable
from feedline.preprocess.series.series import SeriesSource, series_of_tables, transformed, unbroken_runs
from feedline.preprocess.series.time_columns import DATES, ROWS
from feedline.preprocess.series.wide import as_long_table
from feedline.preprocess.sources.discovery import CHECK, Discovery, Unread, size_and_time
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.leftovers import extension_of
from feedline.preprocess.sources.python_source import RunPython
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.sources.walk import Listing, describe_files
from feedline.preprocess.transforms import Dropped, Transforms
from feedline.runtime.user_functions import TransformError
from feedline.series.config import FORECAST, SeriesPreprocessSettings, SeriesSettings
from feedline.series.moments import moments_of, statistics_of
from feedline.store.example import Example, Payload
from feedline.utils.formatting import column_name

_HAS_GAPS = f"{CHECK}series with missing values, which no window will hold"
_WORLD_BANK_NOTES = re.compile(r"Metadata_(Country|Indicator)_API_")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_OTHER_TABLES = (".npz", ".h5", ".hdf5", ".nc", ".mat", ".feather", ".jsonl", ".tsf", ".arff")


class SeriesPreprocessor(Preprocessor):
    kind = "series"
    needs_workers = False
    id_labels = ()
    transform_keys = ("values", "times", "columns")
    own_names = ("values", "times", "columns", "series", "follows")

    def __init__(self, settings: SeriesPreprocessSettings) -> None:
        super().__init__(settings)
        self._settings = settings.series
        self._future = settings.series.future or []
        self._is_only_source = len(settings.source) == 1
        self.shard_settings = settings.series.model_dump(include={"max_gap", "future"}, exclude_defaults=True)
        self._layout: dict[str, Any] = {}

    def quick_digest(self, source: SourceSettings) -> str:
        tables = _tables(source.root, Listing(source).files())
        return digest([(name, size_and_time(path)) for name, path in tables.items() if path.is_file()])

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        found.layout = "table"
        tables = _tables(source.root, files)
        if len(tables) > 1:
            found.mark_clutter(path for path in tables.values() if _WORLD_BANK_NOTES.match(path.name))
            tables = {name: path for name, path in tables.items() if not _WORLD_BANK_NOTES.match(path.name)}
        splits = {name: split_in_name(name) for name in tables}
        # A file such as engine_test.csv is just the data, unless another is for training.
        own_splits = not self._is_only_source or (TRAIN in splits.values() and len(set(splits.values())) > 1)
        is_only_file = len(tables) == 1 and self._is_only_source
        named = [*(self._settings.columns or ()), *(self._settings.time or ()), *(source.fields or ())]
        constant = self._constant_columns(list(tables.values()), named) if found.columns.wanted == "all" else None
        for name, path in tables.items():
            found.mark_read(path)
            with found.rejecting_bad_files():
                raw, settings = self._read(path, named)
                if settings is not self._settings:
                    found.layout = "wide table"
                # `series_of_tables` names the unread columns, since it knows which are values.
                names = list(map(column_name, next(iter(raw.values())).names))
                taken = {f"column {each}": each for each in names if constant is None or each not in constant}
                read = series_of_tables(
                    raw,
                    _without_gz(name).rpartition(".")[0] or name,
                    settings,
                    found.notes,
                    is_only_file=is_only_file,
                    columns=found.columns,
                    chosen=found.columns.choose(names, taken),
                )
                found.sources.extend(replace(series, split=splits[name] if own_splits else None) for series in read)

    def _read(self, path: Path, named: list[str]) -> tuple[dict[str, RawTable], SeriesSettings]:
        """The tables of a file, with a row for each time, and the settings to read them with."""
        size_and_time(path)
        tables = read_tables(path, named)
        if "" in tables and (long := as_long_table(tables[""], self._settings)):
            return {"": long[0]}, long[1]
        return tables, self._settings

    def _constant_columns(self, paths: list[Path], named: list[str]) -> set[str]:
        """Those that `fields: all` takes. A column that varies in any series holds values in all of them."""
        constant: dict[str, bool] = {}
        for path in paths:
            with contextlib.suppress(BadFile):  # The file is rejected when it is read again.
                tables, settings = self._read(path, named)
                for raw in tables.values():
                    for name, is_constant in classify_columns(raw, settings).items():
                        constant[name] = constant.get(name, True) and is_constant
        return {name for name in constant if constant[name]}

    def advise_on_unread(self, files: list[Path], source: SourceSettings, found: Discovery) -> Unread | None:
        extension = extension_of(files[0].name)
        if extension in (".txt", ".dat", ".data") and has_rows_of_numbers(files[0]):
            return Unread("they hold rows of numbers; list each in `preprocess.source`, or rename them to .csv", True)
        if is_table(files[0]):
            return Unread("their unpacked copies are read instead; remove those to read them", False)
        if extension in _SPREADSHEETS:
            return Unread("spreadsheets are not read; save each sheet as CSV", True)
        if extension in _OTHER_TABLES:
            return Unread("if they hold series, read them in a Python source, `preprocess.source.examples`", True)
        return super().advise_on_unread(files, source, found)

    def discover_python(self, source: SourceSettings, run: RunPython, found: Discovery) -> None:
        run(lambda example: python_series(example, self.reserved_names, self._settings, found.notes))

    def finish_source(self, source: SourceSettings, found: Discovery, transforms: Transforms) -> None:
        """Fill missing values and run the transforms now, since the splits are cut in what they give."""
        for series in _series_in(found.take_sources()):
            if self._settings.missing == "forward" and (missing := int(np.isnan(series.values).sum())):
                series = replace(series, values=filled_to_the_present(series, self._future))
                found.notes["missing values filled with the one before"] += missing - int(np.isnan(series.values).sum())
            try:
                found.sources.append(transformed(series, transforms) if transforms else series)
            except Dropped as dropped:
                found.notes[str(dropped)] += 1
            except TransformError as error:
                found.reject(series.path, str(error))

    def unify_sources(self, found: Discovery) -> None:
        """The commonest columns win, in the order and spelling of the first table that has them."""
        pool = _series_in(found.take_sources())
        layouts = [(frozenset(map(column_name, series.names)), series.clock) for series in pool]
        if not pool:
            return
        usual = Counter(layouts).most_common(1)[0][0]
        model = pool[layouts.index(usual)]
        time_type = np.result_type(*{series.times.dtype for series in pool})
        self._layout = {"columns": list(model.names), "clock": model.clock}
        if self._future:
            self._layout["future"] = spelt_as_in(model.names, self._future)
        for series, layout in zip(pool, layouts, strict=True):
            if layout != usual:
                found.reject(
                    series.path,
                    f"has the columns {', '.join(series.names):.200} by {series.clock}, and {model.path} has "
                    f"{', '.join(model.names):.200} by {model.clock}; align them, or set `preprocess.series.columns`",
                )
                continue
            order = [list(map(column_name, series.names)).index(column_name(name)) for name in model.names]
            values = series.values if order == sorted(order) else series.values[:, order]
            times = series.times.astype(time_type)
            found.sources.append(replace(series, names=model.names, values=values, times=times))

    def split(self, sources: SourceTable, rules: Splits | None, earlier: Cuts) -> tuple[SourceTable, Cuts]:
        """Rows that have only known-future columns are set aside first, so that no fraction counts them."""
        if not self._future:
            return self._split(sources, rules, earlier)
        pasts, futures = detach_future(_series_in(sources), self._future, self._settings.max_gap)
        parts, cuts = self._split(SourceTable(pasts), rules, earlier)
        return SourceTable(with_forecast_split(list(parts), futures)), cuts

    def _split(self, sources: SourceTable, rules: Splits | None, earlier: Cuts) -> tuple[SourceTable, Cuts]:
        """Cut every series by time, unless the rules assign whole series."""
        if rules is None or rules.stratify or rules.by not in (None, "time"):
            return super().split(sources, rules, earlier)
        if rules.patterns and not (rules.fractions or rules.starts):
            return super().split(sources, rules, earlier)
        if rules.patterns:
            raise ConfigError("`preprocess.splits` names series and also cuts by time. Do one, or add `by: id`.")
        series = _series_in(sources)
        pool = [each for each in series if each.split in (None, TRAIN)] or series
        parts, cuts = cut_by_time(pool, rules, earlier, self._settings.max_gap)
        others = [] if pool is series else [each for each in series if each.split not in (None, TRAIN)]
        return SourceTable([*parts, *others]).sorted_by_id(), cuts

    def describe(self, source: Source) -> dict[str, Any]:
        series = cast(SeriesSource, source)
        facts = {"rows": len(series.times), "columns": list(series.names)}
        if series.clock == ROWS:
            return facts
        ends = series.times[[0, -1]]
        first, last = map(str, (ends.astype("M8[us]") if series.clock == DATES else ends).tolist())
        return facts | {"first": first, "last": last}

    def read(self, source: Source) -> None:
        return None

    def convert(self, source: Source, content: None, transforms: Transforms) -> Converted:
        series = cast(SeriesSource, source)
        # The other columns of future rows are empty by nature, so they break no run.
        is_forecast = self._future and series.split == FORECAST
        known = only_future_columns(series, self._future) if is_forecast else series
        arrays: dict[str, Payload] = {
            "values": np.ascontiguousarray(series.values),
            "times": np.ascontiguousarray(series.times),
            "runs": unbroken_runs(known, self._settings.max_gap),
            "moments": moments_of(series.values),
        }
        labels: dict[str, str | int] = {"series": series.id, "follows": "", **series.labels}
        labels |= {"rows": len(series.times), "history": series.history}
        notes = [_HAS_GAPS] if np.isnan(known.values).any() else []
        return Converted(Example(series.id, labels, arrays), notes=notes, indexed=("runs", "moments"))

    def fit(self, data: FitInput) -> Fit:
        index, is_train, _, earlier, _ = data
        fitted = self._layout | {"transforms": digest(self.transforms.digests())}
        if all(earlier.get(key) == fitted.get(key) for key in (*fitted, "future")):
            return Fit(earlier)
        moments = np.asarray(index["moments_values"].combine_chunks().flatten())
        statistics = statistics_of(moments.reshape(len(index), -1, len(fitted["columns"]))[is_train])
        return Fit(fitted | {name: values.tolist() for name, values in statistics.items()})


def _series_in(sources: SourceTable) -> list[SeriesSource]:
    return cast(list[SeriesSource], list(sources))


def _tables(root: Path, files: FileList) -> dict[str, Path]:
    if root.is_file():
        return {root.name: root}
    if not any(map(is_table, files)):
        raise DataError(f"{root} holds no table. It has {describe_files(files)}. Give {WHAT_IS_READ}.")
    tables = {path.relative_to(root).as_posix(): path for path in files if is_table(path)}
    # A download is often kept beside its unpacked copy.
    return {name: path for name, path in tables.items() if _without_gz(name) == name or _without_gz(name) not in tables}


def _without_gz(name: str) -> str:
    return name[:-3] if name.lower().endswith(".gz") else name
