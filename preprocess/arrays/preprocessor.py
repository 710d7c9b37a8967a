"""Plain arrays as a `Preprocessor`."""

import re
from typing import Any, cast

import numpy as np

from feedline.batch import common_specs
from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Converted, Fit, FitInput, Preprocessor
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues, field_value
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.python_source import Arrays, PythonExample, RunPython, SpooledSource, texts_and_arrays
from feedline.preprocess.sources.source import Source
from feedline.preprocess.transforms import Transforms
from feedline.store.example import Example
from feedline.store.fields import FIELD_PREFIX
from feedline.utils.url import Location

_OWN_NAMES = ("shard", "split", "source_stamp", *common_specs(0))
_DERIVED = re.compile(r"(.*)_(offset|bytes|shape|padding|lengths)")


class ArraysPreprocessor(Preprocessor):
    kind = "arrays"

    def __init__(self, settings: PreprocessSettings) -> None:
        super().__init__(settings)
        self.needs_workers = bool(self.transforms)

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        raise ConfigError(
            f"plain arrays come from your own code, not from {source}. Name it in `preprocess.source.examples`."
        )

    def discover_python(self, source: SourceSettings, run: RunPython, found: Discovery) -> None:
        def make(example: PythonExample) -> Source:
            spooled = example.spooled({})
            arrays = {key: np.asarray(example.values[key]) for key in spooled.names}
            return spooled.with_fields(_fields_of(spooled.labels, arrays))

        run(make)

    def describe(self, source: Source) -> dict[str, Any]:
        arrays = cast(SpooledSource, source).arrays()
        return {"arrays": [f"{name} {array.dtype} {list(array.shape)}" for name, array in arrays.items()]}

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
        if transforms:
            before = {name: None for name in source.fields if name not in transforms.listed}
            transforms.changes.update({**before, **_fields_of(texts, arrays)})
        return Converted(Example(source.id, {**texts}, {**arrays}))

    def listed_fields(self, source: Source) -> FieldValues:
        """Those from `id_pattern`. Transforms get the others as the texts and arrays that they also are."""
        stored = (*source.labels, *cast(SpooledSource, source).names)
        return {name: value for name, value in source.fields.items() if name not in stored}

    @classmethod
    def is_field(cls, key: str, value: Any) -> bool:
        return False

    def fields_in_shard(self, shard: Location, rows: Any, dtypes: dict[str, str]) -> dict[str, FieldValues]:
        texts = _text_columns(rows.drop_columns("source_stamp"))
        numbers = [name for name in dtypes if not len(rows[f"{name}_shape"][0])]
        content = shard.read_bytes() if numbers else b""
        return {
            row["id"]: _fields_of(
                {name: row[name] for name in texts},
                {name: np.frombuffer(content, dtypes[name], 1, row[f"{name}_offset"]).reshape(()) for name in numbers},
            )
            for row in rows.to_pylist()
        }

    def fit(self, data: FitInput) -> Fit:
        table = data.table
        texts = _text_columns(table)
        own = [name for name in table.column_names if name not in texts and not name.startswith(FIELD_PREFIX)]
        return Fit({"texts": texts, "axes": {name: len(table[name][0]) for name in own if name.endswith("_shape")}})


def _text_columns(table: Any) -> list[str]:
    return [field.name for field in table.schema if str(field.type) == "large_string" and field.name != "id"]


def _fields_of(texts: dict[str, str], arrays: Arrays) -> FieldValues:
    """Every text and every single number. The speaker and the subject are fields as labels already."""
    # A hash in 64 unsigned bits is a valid array, but may be too large for a field.
    numbers = {
        name: array
        for name, array in arrays.items()
        if not array.ndim and not (array.dtype == np.uint64 and array >= 2**63)
    }
    fields = {name: field_value(name, number) for name, number in numbers.items()}
    return fields | {name: text for name, text in texts.items() if name not in GROUP_FIELDS}
