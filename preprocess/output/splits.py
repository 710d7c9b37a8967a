"""Assigns each source to a split."""

import fnmatch
import hashlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from feedline.config.splits import TRAIN, Splits
from feedline.errors import ConfigError
from feedline.preprocess.output.stratify import stratified
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.spill.texts import is_among
from feedline.utils.formatting import counted, nearest

Cuts = dict[str, str]
"""The boundaries between splits, as the manifest stores them.

Stratified splits have no boundaries. What keeps their examples in place is the published split of each id.
"""
GROUPED_BY = ""
"""Under this key, which no split or example has, cuts say whether subjects are kept together without being asked."""
_SUBJECT = "subject"

Hashes = NDArray[np.uint64]


def assign_splits(sources: SourceTable, rules: Splits | None, earlier: Cuts) -> tuple[SourceTable, Cuts]:
    """The sources with their splits, and the hash at which each split that is given as a fraction ends.

    With the `earlier` cuts of a published dataset, no group moves, whatever was added or removed.
    """
    own_names = [name or TRAIN for name in sources.split_names]
    names = list(dict.fromkeys([TRAIN, *own_names, *(rules.patterns | rules.fractions if rules else ())]))
    numbers = np.array([names.index(name) for name in own_names], np.uint32)[sources.split_numbers()]
    if rules is None:
        return sources.with_splits(names, numbers), {}
    if rules.by == "time" or rules.starts:
        raise ConfigError("`preprocess.splits`: only series are split by time. Write an id like a date in [brackets].")
    may_choose = rules.by is None and bool(rules.fractions)
    rules = rules.model_copy(update={"by": rules.by or "id"})
    if numbers.all():  # A corpus with no train part of its own is one pool.
        numbers[:] = names.index(TRAIN)
    values = None if rules.by == "id" else _values_of(sources, str(rules.by), "by")
    groups = values.__iter__ if values else sources.ids
    in_pool = numbers == names.index(TRAIN)
    if named := _match_patterns(dict.fromkeys(values).__iter__ if values else sources.ids, rules):
        for row, group in enumerate(groups()):
            if group in named:
                numbers[row] = names.index(named[group])
                in_pool[row] = False

    hashes = _hashes(groups())
    choice: Cuts = {}
    if may_choose:
        hashes, choice = _by_subject_or_id(sources, hashes, in_pool, len(rules.fractions), earlier)
    earlier = {key: value for key, value in earlier.items() if key != GROUPED_BY}
    pooled = hashes[in_pool]
    if rules.fractions and not earlier and (count := _count_distinct(pooled)) <= len(rules.fractions):
        raise ConfigError(
            f"`preprocess.splits`: {counted(count, str(rules.by))} cannot fill train and "
            f"{', '.join(rules.fractions)}. Add data, remove a split, or change `by`."
        )
    if rules.stratify:
        cuts = Cuts()
        chosen = _stratified(sources.take(np.flatnonzero(in_pool)), pooled, rules.stratify, rules.fractions, earlier)
        numbers[in_pool] = list(map(names.index, chosen))
    else:
        cuts = earlier or _cut(hashes[is_among(hashes, pooled)], rules)
        ascending = sorted(cuts, key=cuts.__getitem__)
        ends = np.array([int(cuts[name], 16) for name in ascending], np.uint64)
        numbers[in_pool] = np.array([names.index(name) for name in (*ascending, TRAIN)])[np.searchsorted(ends, pooled)]
    return sources.with_splits(names, numbers), cuts | choice


def subjects_in_several_splits(sources: Iterable[Source]) -> list[str]:
    splits = defaultdict(set)
    for source in sources:
        if subject := _subject_of(source):
            splits[subject].add(source.split)
    return [subject for subject, own in splits.items() if len(own) > 1]


def _hashes(groups: Iterable[str]) -> Hashes:
    """Cuts are stored as these, so they must never change."""
    return np.fromiter((int.from_bytes(hashlib.sha256(group.encode()).digest()[:8]) for group in groups), np.uint64)


def _count_distinct(hashes: Hashes) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + bool(len(hashes))


def _stratified(
    pool: SourceTable, hashes: Hashes, by: str, fractions: dict[str, float], earlier: Cuts
) -> Iterator[str]:
    groups = [f"{each:016x}" for each in hashes.data]
    classes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    fixed = {}
    for group, example_id, label in zip(groups, pool.ids(), _values_of(pool, by, "stratify"), strict=True):
        classes[group][label] += 1
        if (before := earlier.get(example_id)) in (TRAIN, *fractions):
            fixed[group] = str(before)
    return map(stratified({group: classes[group] for group in sorted(classes)}, fractions, fixed).__getitem__, groups)


def _by_subject_or_id(
    sources: SourceTable, by_id: Hashes, in_pool: NDArray[np.bool_], held_out: int, earlier: Cuts
) -> tuple[Hashes, Cuts]:
    """The hash of each source's group where the config names none, and the record of that choice.

    A dataset that was divided by id stays so, and so does one with too few subjects to give each split one.
    """
    candidates = np.flatnonzero(sources.has_label(_SUBJECT) | sources.has_fields())
    subjects = list(map(sys.intern, map(_subject_of, sources.take(candidates))))
    if not any(subjects):
        if earlier.get(GROUPED_BY) == _SUBJECT:
            raise ConfigError(
                "the dataset's splits keep each subject together, and its examples have no subject any more, so they "
                "would move. Give the subjects again, or set `preprocess.splits.by: id` to divide the dataset anew."
            )
        return by_id, {}
    hashes = by_id.copy()
    hashes[candidates[np.fromiter(map(bool, subjects), bool)]] = _hashes(filter(None, subjects))
    if earlier.get(GROUPED_BY) == _SUBJECT if earlier else _count_distinct(hashes[in_pool]) > held_out:
        return hashes, {GROUPED_BY: _SUBJECT}
    return by_id, {GROUPED_BY: "id"}


def _subject_of(source: Source) -> str:
    subject = source.fields.get(_SUBJECT, source.labels.get(_SUBJECT))
    return "" if subject is None or isinstance(subject, np.ndarray) else _as_text(subject)


def _values_of(sources: SourceTable, name: str, key: str) -> list[str]:
    """Each example's value of a field, as text. `key` is the setting that names the field."""
    subject = f"`preprocess.splits.{key}` is {name}"
    texts = []
    for source in sources:
        value = source.fields[name] if name in source.fields else source.labels.get(name)
        if isinstance(value, np.ndarray):
            raise ConfigError(f"{subject}, which holds arrays. Name a field of text, whole numbers or booleans.")
        if key == "stratify" and isinstance(value, float) and value % 1 > 0:
            raise ConfigError(
                f"{subject}, which holds fractions, not classes. Add a column of its ranges, and name that."
            )
        # Interned, so that a speaker's name is in memory once.
        texts.append("" if value is None or value != value else sys.intern(_as_text(value)))
    missing = sources.take(np.flatnonzero(np.fromiter((not text for text in texts), bool)))
    if missing and len(missing) == len(sources):
        names = sorted({each for source in sources for each in (*source.labels, *source.fields)} - {name})
        hint = f" Did you mean {match!r}?" if (match := nearest(name, names)) else ""
        raise ConfigError(
            f"{subject}, but {missing[0].path} has no {name}, nor has any other example; their fields are: "
            f"{', '.join(names) or 'none'}.{hint} Name its column in `preprocess.source.fields`, or say where ids hold "
            f"it, as in `preprocess.source.id_pattern: '{{{name}}}/*'`. Transforms run too late to give it."
        )
    if missing:
        raise ConfigError(
            f"{subject}, but {missing[0].id!r} ({missing[0].path}) has no {name}; {len(missing):,} of "
            f"{len(sources):,} examples lack it. Fill it in, or remove them from the source."
        )
    return texts


def _as_text(value: object) -> str:
    """As a config would write it. 3.0 is 3, so that no group moves when its column becomes one of floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _match_patterns(groups: Callable[[], Iterator[str]], rules: Splits) -> dict[str, str]:
    """The split of each group that a pattern names. `groups` goes through them all, each time that it is called."""
    wanted = {pattern for patterns in rules.patterns.values() for pattern in patterns}
    exact = wanted.intersection(groups()) if wanted else wanted
    named: dict[str, str] = {}
    for split, patterns in rules.patterns.items():
        for pattern in patterns:
            # An exact name needs no search, which keeps a long list of ids quick.
            matches = [pattern] if pattern in exact else fnmatch.filter(groups(), pattern)
            if not matches:
                raise ConfigError(
                    f"`preprocess.splits.{split}`: {pattern!r} matches no {rules.by}; "
                    f"they look like {next(groups())!r}. Correct it or remove it."
                )
            for group in matches:
                if named.setdefault(group, split) != split:
                    raise ConfigError(
                        f"`preprocess.splits`: {group!r} matches both {named[group]} and {split}. Narrow one of them."
                    )
    return named


def _cut(hashes: Hashes, rules: Splits) -> Cuts:
    """Give each split the run of groups, in hash order, whose examples come nearest to its fraction."""
    fractions = rules.fractions
    hashes = np.sort(hashes)
    # How many examples come before each group, and last how many there are.
    reached = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1], [True]]))
    cuts = {}
    taken = 0
    for number, (name, fraction) in enumerate(fractions.items()):
        target = int(reached[taken]) + fraction * len(hashes)
        # Leave a group for each later split, and one for train.
        ends = reached[taken + 1 : len(reached) - (len(fractions) - number)]
        taken += 1 + int(np.abs(ends - target).argmin())
        cuts[name] = f"{int(hashes[reached[taken] - 1]):016x}"
    return cuts
