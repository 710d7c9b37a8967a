"""Assigns each source to a split."""

import fnmatch
import hashlib
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from feedline.config.splits import TRAIN, Splits
from feedline.errors import ConfigError
from feedline.preprocess.sources.discovery import Source
from feedline.utils.formatting import counted

Cuts = dict[str, str]
"""The boundaries between splits, as the manifest stores them."""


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
    groups = [_group_of(source, str(rules.by)) for source in sources]
    named = _match_patterns(groups, rules)
    pool = [group for group, split in zip(groups, splits, strict=True) if split == TRAIN and group not in named]
    hashes = {group: hashlib.sha256(group.encode()).hexdigest()[:16] for group in pool}
    cuts = earlier or _cut(Counter(hashes[group] for group in groups if group in hashes), rules)
    ascending = sorted(cuts, key=cuts.__getitem__)

    def split_of(group: str, own: str) -> str:
        if group in named:
            return named[group]
        return next((name for name in ascending if hashes[group] <= cuts[name]), TRAIN) if own == TRAIN else own

    return list(map(split_of, groups, splits)), cuts


def _group_of(source: Source, by: str) -> str:
    if by == "id":
        return source.id
    if not source.labels.get(by):
        raise ConfigError(
            f"`preprocess.splits.by` is {by}, but {source.path} has no {by}. "
            f"Say where ids hold it, as in `preprocess.source.id_pattern: '{{{by}}}/*'`."
        )
    return source.labels[by]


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
    fractions = rules.shares
    hashes = sorted(sizes)
    if fractions and len(hashes) <= len(fractions):
        raise ConfigError(
            f"`preprocess.splits`: {counted(len(hashes), str(rules.by))} cannot fill train and {', '.join(fractions)}. "
            "Add data, remove a split, or change `by`."
        )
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
