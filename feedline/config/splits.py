"""The `splits` section, whose keys are the user's own split names."""

import datetime
import math
import re
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, field_validator, model_validator

from feedline.config.values import Section, check_name, parse_fraction, setting

TRAIN = "train"
VALIDATION = "validation"
_USUAL_GROUPS = ("id", "speaker", "subject", "time")


def _parse_rule(value: Any) -> float | list[str] | str:
    if isinstance(value, datetime.date) or re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:.]+\S*)?", str(value)):
        return datetime.datetime.fromisoformat(str(value)).isoformat()
    if isinstance(value, list | tuple) and value and all(isinstance(item, str | int) for item in value):
        return [str(item) for item in value]
    if value in _USUAL_GROUPS:
        raise ValueError(f"did you mean `by: {value}`?")
    if isinstance(value, str) and not re.fullmatch(r"[-\d.,\s]*%?", value):
        return [str(value)]
    if not isinstance(value, str | float | int):
        raise ValueError("write a fraction (5%), a pattern of ids ('*_test') or a list of ids and patterns")
    fraction = parse_fraction(value)
    if fraction == 0:
        raise ValueError("a split's fraction must be above 0%; remove the split instead")
    return fraction


class Splits(Section):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, PlainValidator(_parse_rule)]] = Field(init=False)

    by: str | None = setting(
        None,
        "The field whose examples stay in one split, and which patterns match; or `id`, or `time`.",
        unset="`id`; `time` for series",
    )
    stratify: str | None = setting(None, "A field of whose classes each split gets its fraction.")

    @property
    def fractions(self) -> dict[str, float]:
        """Train is left out: it takes what remains."""
        rules = sorted(self.__pydantic_extra__.items())
        return {name: rule for name, rule in rules if isinstance(rule, float) and name != TRAIN}

    @property
    def patterns(self) -> dict[str, list[str]]:
        return {name: rule for name, rule in self.__pydantic_extra__.items() if isinstance(rule, list)}

    @property
    def starts(self) -> dict[str, str]:
        """The date and time at which each split of a series begins."""
        return {name: rule for name, rule in self.__pydantic_extra__.items() if isinstance(rule, str)}

    @field_validator("by")
    @classmethod
    def _fold_usual_groups(cls, by: str | None) -> str | None:
        return by.lower() if by and by.lower() in _USUAL_GROUPS else by

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for name in self.__pydantic_extra__:
            check_name(name)
        if self.stratify and (self.by == "time" or self.starts):
            raise ValueError("`stratify` divides whole examples, so it cannot cut by time; remove one of the two")
        if self.stratify and not self.fractions:
            raise ValueError("`stratify` needs a split with a fraction, such as `validation: 10%`; add one")
        rest = 1 - sum(self.fractions.values())
        if rest < 1e-9:
            raise ValueError("the fractions leave nothing to train on; keep their sum below 100%")
        train = self.__pydantic_extra__.get(TRAIN, rest)
        if isinstance(train, float) and not math.isclose(train, rest):
            raise ValueError(f"train takes what the other fractions leave, here {rest * 100:g}%; remove its fraction")
        return self
