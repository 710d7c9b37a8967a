"""Write the tables of docs/config.md from the config's schema. The text around them is kept.

A table lies between `<!-- keys: SECTION -->`, or `<!-- keys: SECTION for KIND -->`, and `<!-- end -->`. Each key goes
to the nearest section above it that has one.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from feedline.config.compose import config_schema, kinds_with
from feedline.config.values import UNSET, ByteSize, PerAxis, Proportion, Section, Switch

PAGE = Path(__file__).resolve().parents[2] / "docs/config.md"
_TABLE = re.compile(r"(<!-- keys: ([\w. ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TOP = "config"


class Key(NamedTuple):
    path: tuple[str, ...]
    field: FieldInfo
    default: Any


def keys_of(section: type[Section], parents: tuple[str, ...] = (), preset: Any = None) -> Iterator[Key]:
    """`preset` is the section's default in its parent, which overrules the defaults of its own fields."""
    fields = section.model_fields
    # Required keys first, and the `args` that sections inherit last.
    for name in sorted(fields, key=lambda name: (not fields[name].is_required(), name == "args")):
        field = fields[name]
        default = getattr(preset, name) if isinstance(preset, section) else field.get_default(call_default_factory=True)
        yield Key((*parents, name), field, default)
        for part in _parts(field.annotation):
            if isinstance(part, type) and issubclass(part, Section):
                yield from keys_of(part, (*parents, name), default)


def _parts(annotation: Any) -> Iterator[Any]:
    """The plain types and choices inside unions and lists."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (None, Literal):
        yield annotation
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _parts(argument)


def written_default(key: Key) -> str:
    """As a config would have it, in backticks, or else in words."""
    extras = key.field.json_schema_extra
    marks = key.field.metadata
    value = key.default
    if isinstance(extras, dict):
        return str(extras[UNSET])
    if value is PydanticUndefined:
        return "required"
    if value is None or isinstance(value, Section):
        return "`false`" if Switch in marks else ""
    if get_args(Proportion)[1] in marks:
        return f"`{value * 100:g}%`"
    if get_args(ByteSize)[1] in marks:
        power = max(power for power in range(5) if value % 1000**power == 0)
        return f"`{value // 1000**power}{('', 'k', 'M', 'G', 'T')[power]}B`"
    return f"`{_as_yaml(value[0] if PerAxis in marks and len(set(value)) == 1 else value)}`"


def _as_yaml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _meaning(key: Key) -> str:
    if not key.field.description:
        raise ValueError(f"`{'.'.join(key.path)}` has no description; give it one where it is defined")
    parts = list(_parts(key.field.annotation))
    choices = [f"`{choice}`" for part in parts if get_origin(part) is Literal for choice in get_args(part)]
    if not choices:
        return key.field.description
    *others, last = [*choices, "a number"] if int in parts else choices
    lead = "Any of " if get_origin(key.field.annotation) is list else ""
    return f"{lead}{', '.join(others)}{' or ' if others else ''}{last}. {key.field.description}"


def _kinds(path: tuple[str, ...]) -> list[str]:
    if path[0] != "pipeline":
        return []
    inner = path[2:] if path[1:2] == ("augment",) else path[1:]
    return [kind for depth in (1, 2) for kind in kinds_with(".".join(inner[:depth]))]


def _place(key: Key, tables: list[str]) -> tuple[str, str]:
    """The key's table, and its name there."""
    for depth in reversed(range(len(key.path))):
        section = ".".join(key.path[:depth]) or _TOP
        for table in (*(f"{section} for {kind}" for kind in _kinds(key.path)), section):
            if table in tables:
                return table, ".".join(key.path[depth:])
    raise ValueError(f"the page has no table for `{'.'.join(key.path)}`; add the marks of one")


def with_tables(page: str, schema: type[Section] | None = None) -> str:
    rows: dict[str, list[str]] = {match[2]: [] for match in _TABLE.finditer(page)}
    for key in keys_of(schema or config_schema()):
        table, name = _place(key, list(rows))
        rows[table].append(f"| `{name}` | {written_default(key)} | {_meaning(key)} |\n".replace("|  |", "| |"))
    if empty := [table for table in rows if not rows[table]]:
        raise ValueError(f"no key belongs in the table `{empty[0]}`; remove it from the page")
    head = "\n| key | default | meaning |\n|---|---|---|\n"
    return _TABLE.sub(lambda match: f"{match[1]}{head}{''.join(rows[match[2]])}\n{match[3]}", page)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
