"""Assigns each source to a split."""

import fnmatch
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from feedline.config.splits import TRAIN, Splits
from feedline.errors import ConfigError
from feedline.preprocess.output.stratify import stratified
from feedline.preprocess.sources.discovery import Source
from feedline.utils.formatting import counted, nearest

Cuts = dict[str, str]
"""The boundaries between splits, as the manifest stores them.

Stratified splits have no boundaries. What keeps their examples in place is the published split of each id.
"""


def assign_splits(sources: list[Source], rules: Splits | None, earlier: Cuts) -> tuple[list[str], Cuts]:
    """Each source's split, and the hash at which each split that is given as a fraction ends.

    With the `earlier` cuts of a published dataset, no group moves, whatever was added or removed.
    """
    splits = [source.split or TRAIN for source in sources]
    if rules is None:
        return splits, {}
    if rules.by == "time" or rules.starts:
        raise ConfigError("`preprocess.splits`: only series are split by time. Write an id like a date in [brackets].")
    rules = rules.model_copy(update={"by": rules.by or "id"})
    if TRAIN not in splits:  # A corpus with no train part of its own is one pool.
        splits = [TRAIN] * len(sources)
    groups = [source.id for source in sources] if rules.by == "id" else _values_of(sources, str(rules.by), "by")
    named = _match_patterns(groups, rules)
    pool = [group for group, split in zip(groups, splits, strict=True) if split == TRAIN and group not in named]
    hashes = {group: hashlib.sha256(group.encode()).hexdigest()[:16] for group in pool}
    if rules.fractions and not earlier and len(hashes) <= len(rules.fractions):
        raise ConfigError(
            f"`preprocess.splits`: {counted(len(hashes), str(rules.by))} cannot fill train and "
            f"{', '.join(rules.fractions)}. Add data, remove a split, or change `by`."
        )
    if rules.stratify:
        members = [row for row, group in enumerate(groups) if splits[row] == TRAIN and group in hashes]
        labels = _values_of([sources[row] for row in members], rules.stratify, "stratify")
        classes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        fixed = {}
        for row, label in zip(members, labels, strict=True):
            classes[groups[row]][label] += 1
            if (before := earlier.get(sources[row].id)) in (TRAIN, *rules.fractions):
                fixed[groups[row]] = str(before)
        chosen = stratified(
            {group: classes[group] for group in sorted(hashes, key=hashes.__getitem__)}, rules.fractions, fixed
        )
        pairs = zip(groups, splits, strict=True)
        return [named.get(group) or (chosen[group] if own == TRAIN else own) for group, own in pairs], {}
    cuts = earlier or _cut(Counter(hashes[group] for group in groups if group in hashes), rules)
    ascending = sorted(cuts, key=cuts.__getitem__)

    def split_of(group: str, own: str) -> str:
        if group in named:
            return named[group]
        return next((name for name in ascending if hashes[group] <= cuts[name]), TRAIN) if own == TRAIN else own

    return list(map(split_of, groups, splits)), cuts


def _values_of(sources: list[Source], name: str, key: str) -> list[str]:
    """Each example's value of a field, as text. `key` is the setting that names the field."""
    values = [source.fields[name] if name in source.fields else source.labels.get(name) for source in sources]
    subject = f"`preprocess.splits.{key}` is {name}"
    if any(isinstance(value, np.ndarray) for value in values):
        raise ConfigError(f"{subject}, which holds arrays. Name a field of text, whole numbers or booleans.")
    if key == "stratify" and any(isinstance(value, float) and value % 1 > 0 for value in values):
        raise ConfigError(f"{subject}, which holds fractions, not classes. Add a column of its ranges, and name that.")
    missing = [source for source, value in zip(sources, values, strict=True) if value in (None, "") or value != value]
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
    return list(map(_as_text, values))


def _as_text(value: object) -> str:
    """As a config would write it. 3.0 is 3, so that no group moves when its column becomes one of floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _match_patterns(groups: Iterable[str], rules: Splits) -> dict[str, str]:
    distinct = dict.fromkeys(groups)
    named: dict[str, str] = {}
    for split, patterns in rules.patterns.items():
        for pattern in patterns:
            # An exact name needs no search, which keeps a long list of ids quick.
            matches = [pattern] if pattern in distinct else fnmatch.filter(distinct, pattern)
            if not matches:
                raise ConfigError(
                    f"`preprocess.splits.{split}`: {pattern!r} matches no {rules.by}; "
                    f"they look like {next(iter(distinct))!r}. Correct it or remove it."
                )
            for group in matches:
                if named.setdefault(group, split) != split:
                    raise ConfigError(
                        f"`preprocess.splits`: {group!r} matches both {named[group]} and {split}. Narrow one of them."
                    )
    return named


def _cut(sizes: Counter[str], rules: Splits) -> Cuts:
    """Give each split the run of groups, in hash order, whose examples come nearest to its fraction."""
    fractions = rules.fractions
    hashes = sorted(sizes)
    reached = [0, *accumulate(sizes[group] for group in hashes)]
    cuts = {}
    taken = 0
    for number, (name, fraction) in enumerate(fractions.items()):
        target = reached[taken] + fraction * reached[-1]
        # Leave a group for each later split, and one for train.
        ends = range(taken + 1, len(hashes) - (len(fractions) - number) + 1)
        taken = min((abs(reached[end] - target), end) for end in ends)[1]
        cuts[name] = hashes[taken - 1]
    return cuts
