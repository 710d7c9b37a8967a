"""Time series as a `feedline.kind.Kind`."""

from typing import TYPE_CHECKING, Any

from feedline.batch import Batch
from feedline.config.schema import PipelineSettings
from feedline.plan.plan import Rank
from feedline.series.collator import SeriesFeed
from feedline.store.reader import Store
from feedline.utils.formatting import column_name

if TYPE_CHECKING:
    from feedline.utils.preview import Strip


def read_example(store: Store, row: int) -> dict[str, Any]:
    fitted = store.manifest.fitted
    times = store.read("times", row)
    return {
        "series": store.index.value("series", row),
        "columns": list(fitted["columns"]),
        "values": store.read("values", row),
        "times": times.view("M8[us]") if fitted["clock"] == "dates" else times,
    }


def describe(store: Store) -> dict[str, Any]:
    rows = store.index.numbers("rows")
    fitted = store.manifest.fitted
    by_split = {split: int(rows[store.rows_of(split)].sum()) for split in store.manifest.splits}
    return {"columns": fitted["columns"], "ordered_by": fitted["clock"], "rows": by_split}


def prepare_mixture(store: Store) -> None:
    store.require_alike("columns", lambda manifest: list(map(column_name, manifest.fitted["columns"])))


def open_feed(store: Store, settings: PipelineSettings, split: str, rank: Rank) -> SeriesFeed:
    return SeriesFeed(store, settings, split, rank)


def illustrate(store: Store, batch: Batch, slot: int) -> "Strip":
    from feedline.series.preview import draw_window

    return draw_window(store, batch, slot)
