import json

import numpy as np
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline
from feedline.series import Scaler
from tests.support import build, builder_for, cli, epoch_of, needs, pipeline_for, shards_of

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


def write_table(path, spans, missing=()):
    """`value` is 1000 times the series' number plus the hour, so that a window tells where it came from."""
    lines = ["date,ticker,value,double"]
    for number, hours in enumerate(spans):
        for hour in hours:
            value = 1000 * number + hour
            lines.append(
                f"{np.datetime64('2020-01-01T00') + hour}:00,s{number},{value},{'' if value in missing else 2 * value}"
            )
    path.write_text("\n".join(lines))
    return path


def real_rows(batches, key):
    return np.concatenate([batch[key][batch["weight"] > 0] for batch in batches])


def windows_of(dataset, split="train", **window):
    batches = list(pipeline_for(dataset, split, window=window))
    parts = [real_rows(batches, key)[:, :, 0] for key in ("inputs", "targets") if key in batches[0]]
    return sorted(np.hstack(parts).astype(int).tolist())


@pytest.mark.usefixtures("either_way_of_reading")
@pytest.mark.parametrize(("shard_format", "stride", "every", "gap"), [("arrow", 1, 1, 0), ("tfrecord", 5, 3, 2)])
def test_windows_equal_keras_on_real_data(real_data, tmp_path, shard_format, stride, every, gap):
    needs("tensorflow")
    cut = needs("keras").utils.timeseries_dataset_from_array
    table = pyarrow.csv.read_csv(real_data / "series/ETTh1.csv")
    values = np.stack(table.columns[1:], axis=1)
    dataset = build(real_data / "series", tmp_path, format=shard_format, splits={"validation": "10%", "test": "10%"})
    assert np.array_equal(
        np.concatenate([dataset[f"ETTh1@{name}"]["values"] for name in ("train", "validation", "test")]), values
    )
    assert np.array_equal(dataset["ETTh1@test"]["times"], table["date"][-1742:])

    part, options = (
        values[-1742:].astype(np.float32),
        {"sequence_stride": stride, "sampling_rate": every, "batch_size": 4096},
    )
    inputs, targets = (
        next(iter(cut(part, None, 48, **options))),
        next(iter(cut(part[48 * every + gap :, [6, 0]], None, 12, **options))),
    )
    window = {"length": 48, "horizon": 12, "stride": stride, "every": every, "gap": gap, "targets": ["ot", "HUFL"]}
    batches = list(pipeline_for(tmp_path, "test", window=window, batch={"size": 100}))
    assert np.array_equal(real_rows(batches, "targets"), targets)
    assert np.array_equal(real_rows(batches, "inputs"), inputs[: len(targets)])
    assert np.array_equal(real_rows(batches, "start"), np.arange(len(targets)) * stride)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """Three series that start and end apart, with two missing values and a gap in time."""
    root, spans = tmp_path_factory.mktemp("ragged"), [range(60), range(10, 45), [*range(5, 30), *range(33, 70)]]
    splits = {"validation": "2020-01-02 16:00", "test": "2020-01-03T04:00"}
    build(
        write_table(root / "a.csv", spans, {12, 2038}),
        root / "out",
        splits=splits,
        series={"max_gap": "90min"},
        shard_size="1kB",
    )
    return root / "out", {1000 * number + hour for number, hours in enumerate(spans) for hour in hours} - {12, 2038}


@given(
    st.sampled_from(["train", "validation", "test"]),
    st.integers(1, 7),
    st.integers(0, 3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.booleans(),
)
def test_every_whole_window_comes_once_and_none_crosses_an_end_a_hole_or_a_split(
    ragged, split, length, horizon, gap, every, lead_in
):
    dataset, present = ragged
    earliest, first, stop = {"train": (0, 0, 40), "validation": (0, 40, 52), "test": (40, 52, 99)}[split]
    steps = [every * n for n in range(length)] + [every * (length + n) + gap for n in range(horizon)]
    expected = [
        [start + step for step in steps]
        for start in sorted(present)
        if present >= set(range(start, start + steps[-1] + 1))
        and start % 1000 >= (earliest if lead_in else first)
        and start % 1000 + steps[length if horizon else -1] >= first
        and start % 1000 + steps[-1] < stop
    ]
    window = {"length": length, "horizon": horizon, "gap": gap, "every": every, "lead_in": lead_in}
    if expected:
        assert windows_of(dataset, split, **window) == expected
    else:
        with pytest.raises(feedline.ConfigError, match="longest unbroken run"):
            windows_of(dataset, split, **window)


def test_shares_cut_all_series_at_one_time_and_new_rows_move_nothing(tmp_path):
    options = {"splits": {"test": "20%", "validation": "20%"}}
    before = build(write_table(tmp_path / "a.csv", [range(100), range(50)]), tmp_path / "out", **options)
    hours = {example["id"]: (example["values"][[0, -1], 0] % 1000).tolist() for example in before}
    assert hours == {
        "s0@train": [0, 44],
        "s0@validation": [45, 69],
        "s0@test": [70, 99],
        "s1@train": [0, 44],
        "s1@validation": [45, 49],
    }
    shards = shards_of(tmp_path / "out")
    after = build(write_table(tmp_path / "a.csv", [range(300), range(50)]), tmp_path / "out", **options)
    assert after["s0@test"]["values"][[0, -1], 0].tolist() == [70, 299]
    assert len(set(shards_of(tmp_path / "out")) - set(shards)) == 1


def test_whole_series_go_to_splits_by_id_or_by_their_files_names(tmp_path):
    (tmp_path / "in").mkdir()
    write_table(tmp_path / "in/train.csv", [range(9)] * 4)
    assert build(tmp_path / "in", tmp_path / "a", splits={"test": "25%", "by": "id"}).splits == {"train": 3, "test": 1}
    assert build(tmp_path / "in", tmp_path / "b", splits={"test": ["s2"]})["s2"]["split"] == "test"
    write_table(tmp_path / "in/test.csv", [range(9)])
    assert build(tmp_path / "in", tmp_path / "c", splits={"dev": "25%"}).splits == {"train": 4, "dev": 4, "test": 1}


@pytest.mark.parametrize(("normalize", "reference"), [("corpus", "StandardScaler"), ("minmax", "MinMaxScaler")])
def test_scalers_are_fitted_to_the_training_part_as_scikit_learn_does_and_undo_themselves(
    tmp_path, normalize, reference
):
    values = np.random.default_rng(0).normal([1e9, 0, 5], [1, 3, 0], (2, 100, 3)) + np.arange(100)[:, None] * [1, 1, 0]
    values[0, 3, 1] = np.nan
    np.save(tmp_path / "a.npy", values)
    build(tmp_path / "a.npy", tmp_path / "out", kind="series", splits={"test": "30%"})
    fitted = getattr(needs("sklearn.preprocessing"), reference)().fit(values[:, :70].reshape(-1, 3))
    builder = builder_for(tmp_path / "out", normalize=normalize, window={"length": 28, "horizon": 2, "targets": [1, 0]})
    batch, scaler = next(iter(builder.pipeline("test"))), Scaler(**json.loads(json.dumps(builder.scaler().to_dict())))
    assert batch["index"].tolist() == [0, 2, -1, -1]
    assert not batch["inputs"][2:].any()
    np.testing.assert_allclose(batch["inputs"][1], fitted.transform(values[1, 70:98]), atol=1e-6)
    assert np.array_equal(scaler.scale(values[:, 70:98]), batch["inputs"][:2])
    np.testing.assert_allclose(scaler.unscale(batch["targets"][:2]), values[:, 98:, [1, 0]], atol=1e-4, rtol=0)

    np.save(tmp_path / "a.npy", values * 2)
    build(tmp_path / "a.npy", tmp_path / "out", kind="series", splits={"test": "30%"})
    assert builder_for(tmp_path / "out", normalize=normalize).scaler().to_dict()["center"] == scaler.to_dict()["center"]


def test_missing_values_can_be_filled_from_the_past_only(tmp_path):
    dataset = build(
        write_table(tmp_path / "a.csv", [range(5), range(3)], {2, 3, 1000}),
        tmp_path / "out",
        series={"missing": "forward"},
    )
    assert dataset["s0"]["values"][:, 1].tolist() == [0, 2, 2, 2, 8]
    assert np.isnan(dataset["s1"]["values"][0, 1])


def test_ranks_share_the_windows_and_a_state_belongs_to_its_window(ragged):
    settings = {"window": {"length": 3}, "batch": {"size": 5}}
    whole = pipeline_for(ragged[0], **settings)
    parts = [real_rows(list(pipeline_for(ragged[0], rank=rank, world_size=2, **settings)), "inputs") for rank in (0, 1)]
    first = epoch_of(whole)
    assert sorted(np.concatenate(parts).tolist()) == sorted(real_rows(list(whole), "inputs").tolist())
    whole.load_state_dict(whole.state_dict(step=3))
    assert epoch_of(whole) == first[3:]
    with pytest.raises(feedline.ConfigError, match="window was"):
        pipeline_for(ragged[0], **settings | {"window": {"length": 2, "horizon": 2}}).load_state_dict(
            whole.state_dict()
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Add `window"),
        ({"window": {"length": 2, "targets": "valeu"}}, "no column 'valeu'; use one of: value, double"),
        ({"deltas": 1}, "`deltas` is for speech"),
    ],
)
def test_wrong_settings(ragged, settings, message):
    with pytest.raises(feedline.ConfigError, match=message):
        pipeline_for(ragged[0], **settings)


def test_inspect_counts_and_draws_the_windows(ragged, tmp_path):
    facts = json.loads(
        cli("inspect", ragged[0], "--set=pipeline.window={length: 5}", "--preview", tmp_path / "a.png", "--json").stdout
    )
    assert facts["plans"]["train"]["windows"] == len(windows_of(ragged[0], length=5))
    assert (np.asarray(Image.open(tmp_path / "a.png")) == (255, 0, 0)).all(axis=2).any()
