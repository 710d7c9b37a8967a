"""Plain arrays as a `Preprocessor`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from feedline.batch import common_specs
from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Converted, Fit, FitInput, Preprocessor, Transforms
from feedline.preprocess.sources.discovery import Discovery, Source
from feedline.preprocess.sources.python_source import SpooledSource, texts_and_arrays
from feedline.store.example import Example

_OWN_NAMES = ("shard", "split", "source_stamp", *common_specs(0))
_DERIVED = re.compile(r"(.*)_(offset|bytes|shape|padding|lengths)")


class ArraysPreprocessor(Preprocessor):
    kind = "arrays"

    def __init__(self, settings: PreprocessSettings) -> None:
        super().__init__(settings)
        self.needs_workers = bool(self.transforms)

    def discover(self, source: SourceSettings, files: list[Path], found: Discovery) -> None:
        raise ConfigError(
            f"plain arrays come from your own code, not from {source}. Name it in `preprocess.source.examples`."
        )

    def discover_python(self, run: Callable[[], Discovery]) -> Discovery:
        return run()

    def read(self, source: Source) -> Any:
        return cast(SpooledSource, source).arrays()

    def convert(self, source: Source, content: Any, transforms: Transforms) -> Converted:
        example = transforms({"id": source.id, **source.labels, **content})
        del example["id"]
        texts, arrays = texts_and_arrays(example, source.path)
        if not arrays:
            raise BadFile(source.path, "has no array; give at least one")
        for key in example:
            if key in _OWN_NAMES or ((derived := _DERIVED.fullmatch(key)) and derived[1] in arrays):
                raise BadFile(source.path, f"has the key {key!r}, which feedline uses itself; rename it")
        return Converted(Example(source.id, {**texts}, {**arrays}))

    def fit(self, data: FitInput) -> Fit:
        table = data.table
        texts = [field.name for field in table.schema if "string" in str(field.type) and field.name != "id"]
        shapes = [name for name in table.column_names if name.endswith("_shape") and name not in texts]
        return Fit({"texts": texts, "axes": {name: len(table[name][0]) for name in shapes}})
