"""Plain named arrays as a `Kind`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.kind import Kind

if TYPE_CHECKING:
    from feedline.batch import Collator
    from feedline.plan.split import Split
    from feedline.preprocess.preprocessor import Preprocessor
    from feedline.store.reader import Store


class ArraysKind(Kind):
    name = "arrays"
    pipeline_options = ("shortest_first",)

    def preprocessor(self, settings: Any) -> Preprocessor:
        from feedline.preprocess.arrays.preprocessor import ArraysPreprocessor

        return ArraysPreprocessor(settings)

    def collator(self, split: Split[Any]) -> Collator:
        from feedline.arrays.collator import ArraysCollator

        return ArraysCollator(split)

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
