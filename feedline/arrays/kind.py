"""Plain named arrays as a `Kind`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.kind import Kind
from feedline.utils.lazy import imported

if TYPE_CHECKING:
    from feedline.store.reader import Store


class ArraysKind(Kind):
    name = "arrays"
    pipeline_options = ("shortest_first", "masks")

    preprocessor = imported("feedline.preprocess.arrays.preprocessor:ArraysPreprocessor")
    collator = imported("feedline.arrays.collator:ArraysCollator")

    def read_example(self, store: Store, row: int) -> dict[str, Any]:
        texts = {name: store.index.value(name, row) for name in store.manifest.fitted["texts"]}
        return texts | super().read_example(store, row)

    def describe(self, store: Store) -> dict[str, Any]:
        from feedline.arrays.collator import shapes_of

        facts: dict[str, Any] = dict.fromkeys(store.manifest.fitted["texts"], "text")
        for name, dtype in store.manifest.arrays.items():
            axes = (dict.fromkeys([sizes.min(), sizes.max()]) for sizes in shapes_of(store, name).T)
            facts[name] = f"{dtype} [{', '.join(' to '.join(map(str, axis)) for axis in axes)}]"
        return facts

    def prepare_mixture(self, store: Store) -> None:
        store.require_alike("texts", lambda manifest: manifest.fitted["texts"])
        store.require_alike("numbers of axes", lambda manifest: manifest.fitted["axes"])


KIND = ArraysKind()
