"""Time series as a `Kind`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.config.source import SourceSettings
from feedline.kind import Kind
from feedline.series import config
from feedline.utils.formatting import column_name

if TYPE_CHECKING:
    from feedline.batch import Batch, Collator
    from feedline.plan.split import Split
    from feedline.preprocess.preprocessor import Preprocessor
    from feedline.store.reader import Store
    from feedline.utils.preview import Strip


class SeriesKind(Kind):
    name = "series"
    preprocess_settings = config.SeriesPreprocessSettings
    pipeline_settings = config.SeriesPipelineSettings
    pipeline_options = ("normalize: corpus", "normalize: minmax")
    identifying_keys = ("pipeline.window",)

    def recognizes(self, source: SourceSettings, files: list[Path]) -> bool:
        from feedline.preprocess.series.files import has_rows_of_numbers, is_table

        return (source.root.is_file() and has_rows_of_numbers(source.root)) or any(map(is_table, files))

    def readable_files(self) -> str:
        from feedline.preprocess.series.files import WHAT_IS_READ

        return WHAT_IS_READ

    def preprocessor(self, settings: Any) -> Preprocessor:
        from feedline.preprocess.series.preprocessor import SeriesPreprocessor

        return SeriesPreprocessor(settings)

    def collator(self, split: Split[Any]) -> Collator:
        from feedline.series.collator import SeriesCollator

        return SeriesCollator(split)

    def read_example(self, store: Store, row: int) -> dict[str, Any]:
        fitted = store.manifest.fitted
        times = store.read("times", row)
        return {
            "series": store.index.value("series", row),
            "columns": list(fitted["columns"]),
            "values": store.read("values", row),
            "times": times.view("M8[us]") if fitted["clock"] == "dates" else times,
        }

    def describe(self, store: Store) -> dict[str, Any]:
        rows = store.index.numbers("rows")
        fitted = store.manifest.fitted
        by_split = {split: int(rows[store.rows_of(split)].sum()) for split in store.manifest.splits}
        return {"columns": fitted["columns"], "ordered_by": fitted["clock"], "rows": by_split}

    def prepare_mixture(self, store: Store) -> None:
        store.require_alike("columns", lambda manifest: list(map(column_name, manifest.fitted["columns"])))

    def preview(self, store: Store, batch: Batch, slot: int) -> Strip:
        from feedline.series.preview import draw_window

        return draw_window(store, batch, slot)


KIND = SeriesKind()
