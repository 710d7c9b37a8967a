"""`where`, `balance` and `fold`."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from feedline.plan.folds import assign_folds
from tests.support import build, builder_for, files_in, needs, pipeline_for


def ids_of(dataset, split="train", **pipeline):
    builder = builder_for(dataset, **pipeline)
    examples = builder.prepare()
    return [examples[row]["id"] for batch in builder.pipeline(split) for row in batch["index"] if row >= 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("where", "test"),
    [
        ({"word": "no"}, lambda own: own["word"] == "no"),
        ({"word": ["no", "yes"], "age": {"min": 18}}, lambda own: own["word"] != "stop" and own["age"] >= 18),
        ({"score": {"min": 1, "max": 12.5}}, lambda own: 1 <= own["score"] <= 12.5),
        ({"verified": True}, lambda own: own["verified"]),
        ({"verified": "false"}, lambda own: not own["verified"]),
        ({"verified": "yes"}, lambda own: own["verified"]),
        ({"score": range(1, 14)}, lambda own: own["score"] in range(1, 14)),
        ({"score": np.array([2, 12])}, lambda own: own["score"] in (2, 12)),
        ({"word": np.array("no")}, lambda own: own["word"] == "no"),
        ({"word": {"no": 0, "stop": 1}.keys()}, lambda own: own["word"] != "yes"),
        ({"accent": {"missing": False}}, lambda own: "accent" in own),
        ({"accent": {"one_of": "us", "missing": True}}, lambda own: own.get("accent", "us") == "us"),
    ],
)
def test_a_filter_serves_exactly_the_examples_that_meet_it_in_every_split(clips, table, where, test):
    names = list(table)
    for split, own in [("train", names[:96]), ("validation", names[96:108])]:
        assert sorted(ids_of(clips(), split, where=where)) == [name for name in own if test(table[name])]


def test_a_filter_says_what_it_may_lose_by_mistake(clips):
    with pytest.warns(feedline.FeedlineWarning) as caught:
        pipeline_for(clips(), where={"accent": ["us", "englnd"]})
    missing, unknown = (str(warning.message) for warning in caught)
    assert "14 of 96 examples of train have no 'accent'" in missing
    assert "lists 'englnd', which no example has. Did you mean 'england'?" in unknown
    with pytest.warns(feedline.FeedlineWarning, match="lists '-2', '99', which no example has"):
        pipeline_for(clips(), where={"score": [1, -2, 99]})


@pytest.mark.filterwarnings("error")
def test_an_accent_matches_however_it_is_encoded(tmp_path):
    words = ["cafe\u0301", "caf\u00e9", "the\u0301", "eau"]
    build({"examples": [{"id": str(n), "x": 0, "word": word} for n, word in enumerate(words)]}, tmp_path / "out", 0)
    assert sorted(ids_of(tmp_path / "out", where={"word": ["caf\u00e9", "th\u00e9"]})) == ["0", "1", "2"]


def test_numbers_in_text_are_classes_in_their_own_order_and_can_have_a_range(tmp_path):
    examples = [{"id": f"{n}/a", "x": np.zeros(1)} for n in range(12)]
    build({"examples": examples, "id_pattern": "{grade}/*"}, tmp_path / "out", 0)
    assert builder_for(tmp_path / "out").classes("grade") == [str(n) for n in range(12)]
    assert sorted(ids_of(tmp_path / "out", where={"grade": {"min": 9, "max": 10}})) == ["10/a", "9/a"]


@pytest.mark.parametrize("batch", [{"size": 4, "buckets": 1}, {"size": 4, "buckets": 16}, {"seconds": 1}])
def test_each_class_gets_an_equal_part_of_every_epoch_and_no_example_is_forgotten(clips, table, batch):
    pipeline = pipeline_for(clips(), balance="word", batch=batch)
    words, seen = [own["word"] for own in table.values()], Counter()
    for _ in range(6):
        rows = [row for each in pipeline for row in each["index"].tolist() if row >= 0]
        assert Counter(words[row] for row in rows) == {"yes": 32, "no": 32, "stop": 32}
        seen.update(rows)
    assert sorted(seen) == list(range(96))
    assert sorted(ids_of(clips(), "validation", balance="word")) == list(table)[96:108]


def test_a_repeated_example_is_augmented_anew(clips):
    pipeline = pipeline_for(clips(), balance="word", batch={"size": 1}, augment=["spec_augment"])
    served = [(batch["index"][0], batch["features"].tobytes()) for batch in pipeline]
    assert len({row for row, _ in served}) < len(served) == len(set(served))


def test_five_folds_rewrite_no_shard_and_share_no_speaker(clips, table):
    before = files_in(clips()), {path: path.stat().st_mtime_ns for path in clips().rglob("*")}
    held_out = []
    for index in range(5):
        fold = {"index": index, "count": 5, "by": "speaker", "stratify": "word"}
        train, validation = ids_of(clips(), fold=fold), ids_of(clips(), "validation", fold=fold, seed=index)
        assert sorted(train + validation) == list(table)[:108]
        assert not {table[name]["speaker"] for name in train} & {table[name]["speaker"] for name in validation}
        assert len(validation) in (12, 24)
        assert sorted(ids_of(clips(), "test", fold=fold)) == list(table)[108:]
        held_out += validation
    assert sorted(held_out) == list(table)[:108]
    assert (files_in(clips()), {path: path.stat().st_mtime_ns for path in clips().rglob("*")}) == before


def test_folds_keep_the_groups_of_the_stored_splits_unless_told_otherwise(clips, table):
    def speakers(**fold):
        return {table[name]["speaker"] for name in ids_of(clips(), "validation", fold={"count": 3, **fold})}

    assert len(speakers()) == 3 < len(speakers(by="id"))


@given(st.lists(st.integers(0, 4), min_size=6, max_size=80), st.integers(2, 6))
def test_without_groups_folds_differ_by_at_most_one_example_of_any_class(labels, count):
    classes = np.unique(labels, return_inverse=True)[1]
    folds = assign_folds(np.arange(len(classes)), classes, count)
    for own in [folds, *(folds[classes == number] for number in set(classes))]:
        assert np.ptp(np.bincount(own, minlength=count)) <= 1


def test_grouped_folds_are_as_even_as_scikit_learns():
    splitter = needs("sklearn.model_selection").StratifiedGroupKFold(5)
    ours, theirs = [], []
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = np.repeat(np.arange(40), random.integers(1, 30, 40))
        tastes = random.dirichlet([2, 0.7, 0.3], 40)
        classes = np.array([random.choice(3, p=tastes[group]) for group in groups])
        folds = assign_folds(groups, classes, 5)
        assert len(set(zip(groups, folds, strict=True))) == 40
        reference = np.empty_like(folds)
        for number, (_, held_out) in enumerate(splitter.split(classes, classes, groups)):
            reference[held_out] = number
        for spreads, own in [(ours, folds), (theirs, reference)]:
            spreads += [np.std(np.bincount(own[classes == n], minlength=5) / (classes == n).sum()) for n in range(3)]
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


SELECTIONS = [
    {"balance": "word"},
    {"where": {"age": {"min": 18}, "word": ["yes", "no"]}},
    {"fold": {"index": 1, "count": 4, "stratify": "word"}},
    {"balance": "word", "where": {"age": {"max": 60}}, "fold": {"count": 3}, "batch": {"size": 6, "last": "drop"}},
    {"balance": "speaker", "batch": {"seconds": 1, "last": "short"}},
]


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize(("before", "after"), [(1, 3), (2, 1), (3, 2)])
def test_they_resume_exactly_on_another_world_size(clips, selection, before, after):
    options = {"fields": "word", "augment": ["spec_augment"], "batch": {"size": 6, "buckets": 3}} | selection

    def ranks(world):
        return [pipeline_for(clips(), rank=rank, world_size=world, **options) for rank in range(world)]

    def global_batches(pipelines):
        for step in zip(*(itertools.chain(each, each) for each in pipelines), strict=True):
            rows = [(batch, slot) for batch in step for slot in np.flatnonzero(batch["weight"])]
            yield sorted((batch["index"][n], batch["word"][n], batch["features"][n].tobytes()) for batch, n in rows)

    expected, stopped, resumed = list(global_batches(ranks(1))), ranks(before), ranks(after)
    assert list(itertools.islice(global_batches(stopped), 5)) == expected[:5]
    for pipeline in resumed:
        pipeline.load_state_dict(json.loads(json.dumps(stopped[-1].state_dict())))
    assert list(global_batches(resumed)) == expected[5:]
    assert len(expected) == 2 * len(resumed[0]) > 10


@pytest.mark.parametrize(
    ("saved", "now", "difference"),
    [
        (
            {"fold": {"index": 0, "count": 3}},
            {"fold": {"index": 1, "count": 3}},
            "fold was '0 of 3' and is now '1 of 3'",
        ),
        ({"where": {"speaker": "s1"}}, {"where": {"speaker": "s2"}}, "the examples that `where` and `fold` choose"),
        ({"balance": "word"}, {}, "balance was 'word'"),
        ({}, {"batch": {"size": 4, "buckets": 3, "last": "drop"}}, "batch.last was None"),
    ],
)
def test_a_state_of_another_selection_is_refused(clips, saved, now, difference):
    with pytest.raises(feedline.ConfigError, match=difference):
        pipeline_for(clips(), **now).load_state_dict(pipeline_for(clips(), **saved).state_dict())


def test_agents_move_only_in_the_volumes_of_their_fold(scans):
    builder = builder_for(scans(), fold={"count": 3})
    assert [builder.environment(split).num_volumes for split in ("train", "validation")] == [4, 2]
    builder = builder_for(scans(), fold={"count": 6})
    assert [builder.environment(split).num_volumes for split in ("train", "validation")] == [5, 1]


def test_a_series_that_was_cut_by_time_stays_in_one_fold(tmp_path):
    examples = [{"id": f"s{n}", "values": np.arange(20.0)} for n in range(6)]
    build({"examples": examples}, tmp_path / "out", 0, kind="series", splits={"validation": "25%"})
    for index in range(3):
        options = {"fold": {"index": index, "count": 3}, "window": {"length": 3, "horizon": 1, "lead_in": True}}
        train = {name.partition("@")[0] for name in ids_of(tmp_path / "out", **options)}
        held_out = {name.partition("@")[0] for name in ids_of(tmp_path / "out", "validation", **options)}
        assert (len(train), len(held_out), train & held_out) == (4, 2, set())
