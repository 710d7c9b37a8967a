"""Runs `preprocess.transforms` on one example, and takes its fields from what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from feedline.batch import EnterStage
from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues, check_field_name, field_value
from feedline.preprocess.sources.source import Source
from feedline.runtime.user_functions import Function, TransformError, Values, ValuesWithFields
from feedline.store.fields import FieldValue


class Dropped(Exception):
    """A transform returned None, which leaves the example out."""


@dataclass(frozen=True)
class Transforms:
    """The user's functions, in order. False if there are none."""

    functions: list[Function]
    keys: tuple[str, ...]
    """As in `Preprocessor.transform_keys`."""
    is_field: Callable[[str, Any], bool]
    """Whether a key and value that a function returns are a field."""
    reserved: tuple[str, ...]
    code_digests: Sequence[str] = ()
    """One for each function, once `CodeDigests` has set them."""
    enter: EnterStage = lambda stage: None
    stage: str = ""
    """The stage that the time after each function counts for."""
    listed: FieldValues = field(default_factory=dict)
    """The example's fields that the functions find among its keys."""
    unlisted: FieldValues = field(default_factory=dict)
    changes: dict[str, FieldValue | None] = field(default_factory=dict)
    """After a call, the fields that the functions gave the example. None removes one."""

    def __bool__(self) -> bool:
        return bool(self.functions)

    def load(self) -> list[str]:
        """Import and check the functions. Returns digests of their own code alone."""
        return [function.check() for function in self.functions]

    def digests(self) -> list[Any]:
        """Load the functions, and describe their code and arguments."""
        own = self.load()
        arguments = (function.transform.model_dump(include={"args"}) for function in self.functions)
        return [list(pair) for pair in zip(self.code_digests or own, arguments, strict=True)]

    def for_example(self, source: Source, listed: FieldValues) -> Self:
        """The same functions, which are given this example's fields."""
        groups = {name: source.labels[name] for name in GROUP_FIELDS if name in source.labels}
        unlisted = {name: value for name, value in {**groups, **source.fields}.items() if name not in listed}
        return replace(self, listed=listed, unlisted=unlisted, changes={})

    def __call__(self, example: Values) -> Values:
        """The example without its fields, which go to `changes`. Raises Dropped or TransformError."""
        if not self.functions:
            return example
        example_id = example["id"]
        own = set(example)
        fields = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in self.listed.items()}
        unlisted = {name: value for name, value in self.unlisted.items() if name not in own}
        for number, function in enumerate(self.functions):
            given = ValuesWithFields(fields | example, unlisted.__getitem__)
            self.enter(function.stage)
            result = function(given, repr(example_id), partial(np.random.default_rng, [number, *example_id.encode()]))
            self.enter(self.stage)
            if result is None:
                raise Dropped(f"examples dropped by `{function.name}`")
            # Splits and updates go by the id.
            if result.setdefault("id", example_id) != example_id:
                raise TransformError(f"`{function.name}` changed the id {example_id!r}; leave ids as they are")
            # A function that returns a new dict need not copy the fields into it. One that deletes a field removes it.
            removed = dict.fromkeys(fields.keys() - given.keys() - result.keys())
            returned = {key: value for key, value in result.items() if self._is_field(key, value, own)}
            self.changes.update(removed | {key: self._value(key, each, example_id) for key, each in returned.items()})
            fields = {name: value for name, value in (fields | returned).items() if name not in removed}
            example = {key: value for key, value in result.items() if key not in returned}
        if self.keys and self.keys[0] not in example:
            raise TransformError(f"a transform left {example_id!r} without {self.keys[0]!r}; return it too")
        return example

    def _is_field(self, key: str, value: Any, own: set[str]) -> bool:
        if key == "id" or (key in own and key not in self.keys):
            return False
        return (key in self.listed and key not in self.keys) or self.is_field(key, value)

    def _value(self, key: str, value: Any, example_id: str) -> FieldValue | None:
        try:
            if key not in self.listed:
                check_field_name(key, self.reserved)
            return field_value(key, value)
        except ValueError as error:
            raise TransformError(f"a transform gave {example_id!r} the key {key!r}, which {error}") from None
