"""Time series as a `Preprocessor`. Tables are read when they are discovered, since the cuts depend on their times."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN, Splits
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.preprocessor import (
    CHECK,
    Converted,
    Cuts,
    Discovery,
    Fit,
    Preprocessor,
    Source,
    Totals,
    digest,
    size_and_time,
)
from feedline.preprocess.series.cutting import cut_by_time
from feedline.preprocess.series.files import WHAT_IS_READ, is_table
from feedline.preprocess.series.series import Series, filled_forward, read_series, unbroken_runs
from feedline.preprocess.series.statistics import fit_statistics, moments_of
from feedline.preprocess.series.transform import transformed
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.sources.walk import Listing, describe_files
from feedline.runtime.user_functions import Dropped, TransformError
from feedline.series.config import SeriesPreprocessSettings
from feedline.store.example import Example, Payload
from feedline.utils.formatting import column_name


class SeriesPreprocessor(Preprocessor):
    kind = "series"
    needs_workers = False

    def __init__(self, settings: SeriesPreprocessSettings) -> None:
        super().__init__(settings)
        self._settings = settings.series
        self._alone = len(settings.source) == 1
        self.shard_settings = settings.series.model_dump(include={"max_gap"}, exclude_defaults=True)
        self._layout: dict[str, Any] = {}

    def quick_digest(self, source: SourceSettings) -> str:
        tables = _tables(source.root, Listing(source).files())
        return digest([(name, size_and_time(path)) for name, path in tables.items() if path.is_file()])

    def discover(self, source: SourceSettings, listing: Listing, enter: EnterStage) -> Discovery:
        found = Discovery()
        tables = _tables(source.root, listing.files(found.reject))
        splits = {name: split_in_name(name) for name in tables}
        # A file such as engine_test.csv is just the data, unless another is for training.
        own_splits = not self._alone or (TRAIN in splits.values() and len(set(splits.values())) > 1)
        for name, path in tables.items():
            try:
                size_and_time(path)
                alone = len(tables) == 1 and self._alone
                read = read_series(path, name.rpartition(".")[0] or name, self._settings, found.notes, alone=alone)
            except BadFile as error:
                found.reject(error.path, error.reason)
                continue
            for series in read:
                self._add(replace(series, split=splits[name] if own_splits else None), found, enter)
        return found

    def _add(self, series: Series, found: Discovery, enter: EnterStage) -> None:
        if self._settings.missing == "forward" and (missing := int(np.isnan(series.values).sum())):
            series = replace(series, values=filled_forward(series.values))
            found.notes["missing values filled with the one before"] += missing - int(np.isnan(series.values).sum())
        try:
            found.sources.append(transformed(series, self.transforms, enter) if self.transforms else series)
        except Dropped as dropped:
            found.notes[str(dropped)] += 1
        except TransformError as error:
            found.reject(series.path, str(error))

    def reconcile(self, found: Discovery) -> None:
        """The commonest columns win, in the order and spelling of the first table that has them."""
        pool = cast(list[Series], found.sources)
        found.sources = []
        layouts = [(frozenset(map(column_name, series.names)), series.clock) for series in pool]
        if not pool:
            return
        usual = Counter(layouts).most_common(1)[0][0]
        model = pool[layouts.index(usual)]
        time_type = np.result_type(*{series.times.dtype for series in pool})
        self._layout = {"columns": list(model.names), "clock": model.clock}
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
            found.sources.append(
                replace(series, names=model.names, values=values, times=series.times.astype(time_type))
            )

    def cut(self, sources: list[Source], rules: Splits | None, earlier: Cuts) -> tuple[list[Source], Cuts] | None:
        if rules is None or rules.by not in (None, "time") or (rules.patterns and not (rules.shares or rules.starts)):
            return None
        if rules.patterns:
            raise ConfigError("`preprocess.splits` names series and also cuts by time. Do one, or add `by: id`.")
        series = cast(list[Series], sources)
        pool = [each for each in series if each.split in (None, TRAIN)] or series
        parts, cuts = cut_by_time(pool, rules, earlier, self._settings.max_gap)
        others = [] if pool is series else [each for each in series if each.split not in (None, TRAIN)]
        return sorted([*parts, *others], key=lambda part: part.id), cuts

    def read(self, source: Source) -> None:
        return None

    def convert(self, source: Source, content: None, enter: EnterStage) -> Converted:
        series = cast(Series, source)
        arrays: dict[str, Payload] = {
            "values": np.ascontiguousarray(series.values),
            "times": np.ascontiguousarray(series.times),
            "runs": unbroken_runs(series, self._settings.max_gap),
            "moments": moments_of(series.values),
        }
        labels: dict[str, str | int] = {"series": series.id, "follows": "", **series.labels}
        labels |= {"rows": len(series.times), "history": series.history}
        gaps = [f"{CHECK}series with missing values, which no window will hold"] * bool(np.isnan(series.values).any())
        return Converted(Example(series.id, labels, arrays), {}, gaps, ("runs", "moments"))

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        fitted = self._layout | {"transforms": digest(self.transforms.digests())}
        if all(earlier.get(key) == value for key, value in fitted.items()):
            return Fit({}, earlier, {})
        moments = np.asarray(index["moments_values"].combine_chunks().flatten())
        return Fit({}, fitted | fit_statistics(moments.reshape(len(index), -1, len(fitted["columns"]))[is_train]), {})


def _tables(root: Path, files: list[Path]) -> dict[str, Path]:
    if root.is_file():
        return {root.name: root}
    if not any(map(is_table, files)):
        raise DataError(f"{root} holds no table. It has {describe_files(files)}. Give {WHAT_IS_READ}.")
    return {path.relative_to(root).as_posix(): path for path in files if is_table(path)}
