"""What the values of label maps stand for: the classes of mask files, and the ignore label."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from feedline.config.path_pattern import has_wildcard
from feedline.errors import ConfigError
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.volume.cases import ClassMask, VolumeSource
from feedline.preprocess.volume.scan import Image
from feedline.volume.config import VolumeSettings

_USE_A_LIST = "a list in `preprocess.source.labels`, with a pattern for each class"


def classes_in_order(classes: Iterable[str]) -> list[str]:
    """Alphabetical, and with numbers by their value, so that rib_2 comes before rib_10."""
    return sorted(classes, key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name.casefold()), name))


def with_masks(case: VolumeSource, masks: Mapping[str, Image], order: Sequence[str]) -> VolumeSource:
    """`masks` are by class. A class's value is its place in `order`, from 1."""
    present = [(value, name) for value, name in enumerate(order, start=1) if name in masks]
    joined = tuple(ClassMask(value, masks[name]) for value, name in present)
    return replace(case, masks=joined, mask_classes=tuple(name for _, name in present))


def label_values(cases: Iterable[VolumeSource]) -> dict[str, int]:
    """By class, in ascending order. Each source numbers its own classes, so several may disagree."""
    first_with: dict[tuple[int, str], str] = {}
    for case in cases:
        for mask, name in zip(case.masks, case.mask_classes, strict=True):
            first_with.setdefault((mask.value, name), case.path)
    # A class that is known only by its pattern has the value that the user gave it.
    named = [pair for pair in sorted(first_with) if not has_wildcard(pair[1])]
    seen: dict[int | str, tuple[int, str]] = {}
    for pair in named:
        for other in (seen.setdefault(key, pair) for key in pair):
            if other != pair:
                raise ConfigError(
                    f"{other[1]!r} would have the label value {other[0]} in {first_with[other]}, and {pair[1]!r} the "
                    f"value {pair[0]} in {first_with[pair]}. Give each source {_USE_A_LIST}, in the same order."
                )
    return {name: value for value, name in sorted(first_with)}


def note_label_values(cases: Sequence[VolumeSource], found: Discovery) -> None:
    """Tell the values of one source's classes, and which cases lack a class."""
    if not (values := label_values(cases)):
        return
    joined = [case for case in cases if case.masks]
    found.notes["label values " + ", ".join(f"{value} {name}" for name, value in values.items())] += len(joined)
    if partial := [case for case in joined if len(case.masks) < len(values)]:
        name = next(name for name in values if name not in partial[0].mask_classes)
        note = "volumes that lack the mask of a class, which is then background"
        found.notes[f"{CHECK}{note}; {partial[0].id!r} has no mask for {name!r}"] += len(partial)


def note_changes(earlier: Mapping[str, int], values: Mapping[str, int]) -> dict[str, int]:
    """A model that was trained on the published dataset would take those classes for others."""
    changed = [name for name in values if earlier.get(name, values[name]) != values[name]]
    if not changed:
        return {}
    example = f"{changed[0]!r} was {earlier[changed[0]]} and is now {values[changed[0]]}"
    note = f"{CHECK}classes whose label values changed: {example}. To choose the values, write {_USE_A_LIST}"
    return {note: len(changed)}


def renumbering_note(old: int, new: int) -> str:
    return f"label maps in which {old} became {new}"


def shared_ignore_label(cases: Sequence[VolumeSource], settings: VolumeSettings, found: Discovery) -> int | None:
    """A loss takes one ignore label, so there is none unless all sources with label maps have the same."""
    first_with = {case.stored_ignore_label(settings): case.path for case in reversed(cases) if case.has_label_map}
    if len(first_with) <= 1:
        return next(iter(first_with), settings.ignore_label)
    each = ", and ".join(sorted(f"{value or 'none'} for {path}" for value, path in first_with.items()))
    advice = "give them a value that is no class in any source with `preprocess.volume.label_map` and `ignore_label`"
    found.notes[f"{CHECK}sources whose ignore labels differ, so that the dataset has none: {each}; {advice}"] += 1
    return None
