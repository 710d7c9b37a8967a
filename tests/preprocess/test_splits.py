from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError
from feedline.config.splits import Splits
from feedline.preprocess.output.splits import assign_splits
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable


def sources(sizes):
    return [
        Source(f"s{speaker}-{number}", "a.wav", {"speaker": f"s{speaker}"}, 0, 0)
        for speaker, size in enumerate(sizes)
        for number in range(size)
    ]


def assign(examples, earlier=None, **rules):
    assigned, cuts = assign_splits(SourceTable(examples), Splits(**rules), earlier or {})
    return {source.id: source.split for source in assigned}, cuts


def test_shares_by_id_are_exact_and_scattered():
    splits, _ = assign(sources([100] * 10), validation="5%", test=0.2, train="75%")
    assert Counter(splits.values()) == {"train": 750, "validation": 50, "test": 200}
    assert len({name.split("-")[0] for name, split in splits.items() if split == "test"}) == 10


@given(st.lists(st.integers(1, 9), min_size=3, max_size=20), st.integers(1, 49), st.integers(1, 49))
def test_speakers_stay_whole_no_split_is_empty_and_additions_move_nobody(sizes, validation, test):
    rules = {"validation": f"{validation}%", "test": f"{test}%", "by": "speaker"}
    before, cuts = assign(sources(sizes), **rules)
    assert set(before.values()) == {"train", "validation", "test"}
    after, _ = assign(sources([size + 2 for size in sizes] + [5] * 9), cuts, **rules)
    assert before.items() <= after.items()
    assert len({(name.split("-")[0], split) for name, split in after.items()}) == len(sizes) + 9


def test_patterns_and_lists_go_first_and_shares_take_from_the_rest():
    splits, _ = assign(sources([10, 10]), test=["s0-[0-4]", "s1-9"], validation="50%")
    assert [name for name, split in splits.items() if split == "test"] == [*(f"s0-{n}" for n in range(5)), "s1-9"]
    assert Counter(splits.values()) == {"test": 6, "validation": 7, "train": 7}
    assert assign(sources([1, 1]), test=["s1"], by="speaker")[0] == {"s0-0": "train", "s1-0": "test"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"test": "x*"}, "matches no id; they look like 's0-0'"),
        ({"test": "s0-*", "dev": "*-1"}, "'s0-1' matches both test and dev"),
        ({"test": "5%", "dev": "5%", "by": "speaker"}, "2 speakers cannot fill train and dev, test"),
    ],
)
def test_rules_that_cannot_be_met(rules, message):
    with pytest.raises(ConfigError, match=message):
        assign(sources([3, 3]), **rules)


def test_splitting_by_speaker_needs_speakers():
    with pytest.raises(ConfigError, match="id_pattern"):
        assign([Source("a", "a.wav", {}, 0, 0)], test="5%", by="speaker")
