"""Plain arrays as a `Preprocessor`."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage, common_specs
from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Converted, Discovery, Fit, Preprocessor, Source, Totals
from feedline.preprocess.sources.id_pattern import compile_id_pattern, label_from_ids
from feedline.preprocess.sources.python_source import SpooledSource, texts_and_arrays
from feedline.preprocess.sources.walk import Listing
from feedline.store.example import Example

_OWN_NAMES = ("shard", "split", "source_stamp", *common_specs(0))
_DERIVED = re.compile(r"(.*)_(offset|bytes|shape|padding|lengths)")


class ArraysPreprocessor(Preprocessor):
    kind = "arrays"

    def __init__(self, settings: PreprocessSettings) -> None:
        super().__init__(settings)
        self.needs_workers = bool(self.transforms)

    def discover(self, source: SourceSettings, listing: Listing, enter: EnterStage) -> Discovery:
        raise ConfigError(
            f"plain arrays come from your own code, not from {source}. Name it in `preprocess.source.examples`."
        )

    def adopt(self, source: SourceSettings, run: Callable[[], Discovery]) -> Discovery:
        found = run()
        if source.id_pattern is not None:
            label_from_ids(found, compile_id_pattern(source.id_pattern, ("speaker", "subject")))
        return found

    def reconcile(self, found: Discovery) -> None:
        """Transforms may still change the keys, so they are compared as shards are written."""

    def read(self, source: Source) -> Any:
        assert isinstance(source, SpooledSource)
        return source.arrays()

    def convert(self, source: Source, content: Any, enter: EnterStage) -> Converted:
        example = self.transforms.apply({"id": source.id, **source.labels, **content}, enter)
        del example["id"]
        texts, arrays = texts_and_arrays(example, source.path)
        if not arrays:
            raise BadFile(source.path, "has no array; give at least one")
        for key in example:
            if key in _OWN_NAMES or ((derived := _DERIVED.fullmatch(key)) and derived[1] in arrays):
                raise BadFile(source.path, f"has the key {key!r}, which feedline uses itself; rename it")
        return Converted(Example(source.id, {**texts}, {**arrays}), {}, [])

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        texts = [field.name for field in index.schema if "string" in str(field.type) and field.name != "id"]
        axes = {
            name: len(index[name][0]) for name in index.column_names if name.endswith("_shape") and name not in texts
        }
        return Fit({}, {"texts": texts, "axes": axes}, {})
