import codecs
import pickle
import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import ConfigError, DatasetBuilder
from feedline.config.load import load_config

FULL = """\
dataset: shards/librispeech
preprocess:
  source: {path: LibriSpeech/dev-clean}
  format: arrow
  shard_size: 256MB
  max_rejected: 1%
  speech: {sample_rate: 16000, store: logmel, mels: 80}
  splits: {validation: 5%, by: speaker}
pipeline:
  seed: 0
  shuffle: true
  batch: {seconds: 400, buckets: 16}
  dtype: float32
  augment: []
  prefetch: 4
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "job.yaml", overrides)

    return write_and_load


def test_values_get_their_units_and_paths_start_at_the_file(load, tmp_path):
    config = load(FULL)
    assert config.dataset == tmp_path / "shards/librispeech"
    assert config.preprocess.source[0].path == tmp_path / "LibriSpeech/dev-clean"
    assert (config.preprocess.shard_size, config.preprocess.max_rejected) == (256_000_000, 0.01)
    assert config.preprocess.splits.fractions == {"validation": 0.05}
    assert (config.pipeline.batch.seconds, config.pipeline.batch.size) == (400, None)


@pytest.mark.parametrize(
    ("right", "wrong", "line", "advice"),
    [
        ("dataset:", "datset:", 1, "`dataset`"),
        ("shuffle", "shufle", 11, "`shuffle`"),
        ("prefetch", "Prefetch", 15, "`prefetch`"),
        ("mels", "n_mels", 7, "`mels`"),
        ("buckets", "bukets", 12, "`buckets`"),
        ("{path", "{pth", 3, "`path`"),
        ("by:", "bye:", 8, "`by: speaker`"),
        ("augment: []", "augment:\n    - specaugment", 15, "`spec_augment`"),
        ("format: arrow", "mels: 40", 4, "`preprocess.speech.mels`"),
    ],
)
def test_a_misspelt_key_gets_file_line_and_nearest_name(load, tmp_path, right, wrong, line, advice):
    with pytest.raises(ConfigError) as raised:
        load(FULL.replace(right, wrong))
    assert f"{tmp_path / 'job.yaml'}:{line}:" in str(raised.value)
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("arrow", "parquet", r":4: .*'arrow' or 'tfrecord'"),
        ("256MB", "256", r":5: .*with its unit"),
        ("256MB", "big", r":5: .*such as 256MB"),
        ("1%", "1", r":6: .*percentage"),
        ("5%", "100%", r":8: .*nothing to train on"),
        ("5%", "5%, train: 80%", r":8: .*here 95%"),
        ("validation", "../up", r":8: .*cannot name a split"),
        ("seconds: 400", "seconds: 400, size: 3", r":12: .*not both"),
        ("seconds: 400", "seconds: nan", r":12: .*finite"),
        ("{seconds: 400, buckets: 16}", "32", r":12: .*\{size: 32\}"),
        ("prefetch: 4", "prefetch: 0", r":15: .*greater than or equal to 1"),
        ("prefetch: 4", "threads: 8", r"raise prefetch to at least 8"),
        ("prefetch: 4", "seed: 1", r":15: `seed` is already set at .*:10"),
        ("dtype: float32", "dtype: float16\n  output: audio", r"remove dtype"),
        ("mels: 80", "max_hz: 9000", r":7: .*at most 8000"),
        ("mels: 80", "vocabulary: {characters: ABA}", r":7: .*'A' appears twice"),
        ("seed: 0", "seed:\xa00", r":10: .*no-break space"),
        ("  seed", "\tseed", r":10: not valid YAML"),
        ("5%", "*_test", r":8: not valid YAML.*quotes"),
        ("seed: 0", "seed: !!python/name:os.getcwd", r":10: the YAML tag"),
        ("seed: 0", "seed: &a [*a]", r"32 levels"),
        ("mels: 80", "vocabulary: {file: 's3://bucket/a'}", r":7: .*on a local or mounted disk"),
        ("dataset: shards/librispeech", "", r"`dataset` is required"),
        (FULL, "", r"a config is a YAML mapping"),
    ],
)
def test_a_wrong_value_is_explained_in_place(load, right, wrong, message):
    with pytest.raises(ConfigError, match=message):
        load(FULL.replace(right, wrong))


@pytest.mark.parametrize(
    "saved",
    [
        FULL.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.encode("utf-16"),
        FULL.encode("utf-16-le"),
        FULL.replace("arrow", "Arrow").replace("speaker", "SPEAKER").encode(),
        FULL.replace("/", "\\").encode(),
        FULL.replace("256MB", "256 mb").replace("1%", "1 %").encode(),
    ],
)
def test_other_ways_of_saving_give_the_same_config(load, saved):
    assert load(saved) == load(FULL)


def test_text_is_not_turned_into_numbers_or_booleans(load):
    config = load("dataset: 2024\npreprocess:\n  source: {path: x, text_map: {01: no}}\n  splits: {test: [007, 1e3]}")
    assert config.dataset.name == "2024"
    assert config.preprocess.source[0].text_map == {"01": "no"}
    assert config.preprocess.splits.patterns == {"test": ["007", "1e3"]}


def test_merge_keys_and_empty_sections(load):
    config = load("dataset: d\npreprocess:\npipeline:\n  <<: {seed: 3, prefetch: 9}\n  seed: 4")
    assert (config.pipeline.seed, config.pipeline.prefetch, config.preprocess.format) == (4, 9, "arrow")


def test_overrides_are_yaml_and_their_paths_start_at_the_working_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load(FULL, "dataset=here", "pipeline.batch={size: 8}", "preprocess.speech.vocabulary.unknown=drop")
    assert config.dataset == tmp_path / "elsewhere/here"
    assert (config.pipeline.batch.size, config.pipeline.batch.seconds) == (8, None)
    assert config.preprocess.speech.vocabulary.unknown == "drop"
    with pytest.raises(ConfigError, match=r"^--set pipeline.sed=1: .*`seed`"):
        load(FULL, "pipeline.sed=1")
    with pytest.raises(ConfigError, match=r"key\.path=value"):
        load(FULL, "pipeline.seed")


def test_a_dict_is_validated_alike_and_left_untouched():
    config = {"dataset": "d", "pipeline": {"seed": 1}}
    assert load_config(config, ["pipeline.seed=2"]).pipeline.seed == 2
    assert config == {"dataset": "d", "pipeline": {"seed": 1}}
    with pytest.raises(ConfigError, match="write a number"):
        load_config({"dataset": "d", "pipeline": {"prefetch": True}})


def test_a_dumped_config_loads_as_itself(load):
    config = load(FULL, "pipeline.augment=[spec_augment]", "preprocess.max_rejected=100%", "preprocess.splits.t=[a]")
    assert load_config(config.model_dump(mode="json")) == config


def test_a_builder_can_be_sent_to_another_process():
    builder = DatasetBuilder({"dataset": "d", "pipeline": {"augment": ["flip"], "patch": {"size": 8}}})
    echo = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    sent = subprocess.run([sys.executable, "-c", echo], input=pickle.dumps(builder), capture_output=True, check=True)
    returned = pickle.loads(sent.stdout)
    assert returned.config == builder.config
    assert returned._config == builder._config


def test_an_unreadable_file_is_a_config_error(load, tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot be read"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="line 2 is not valid UTF-8"):
        load("dataset: d\n# caf\xe9".encode("latin-1"))


def test_an_oversized_config_and_aliases_that_multiply_are_refused_before_they_take_memory(load):
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]" for level in range(1, 12)]
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r":7: more than 1,000,000 values"):
            load("\n".join(["a0: &a0 x", *levels]))
        with pytest.raises(ConfigError, match=r"/dev/zero: is larger than 4.0 MB"):
            load_config("/dev/zero")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_several_sources_are_a_list_whose_faults_and_overrides_go_by_position(load):
    text = "dataset: d\npreprocess:\n  source:\n    - a\n    - {path: b, split: test}"
    sources = load(text, "preprocess.source.1.name=bee").preprocess.source
    assert [(each.path.name, each.split, each.name) for each in sources] == [("a", None, None), ("b", "test", "bee")]
    with pytest.raises(ConfigError, match=r":5: unknown key `preprocess.source.1.splt`. Did you mean `split`"):
        load(text.replace("split", "splt"))
    with pytest.raises(ConfigError, match=r"is a list; say which entry, from `preprocess.source.0`"):
        load(text, "preprocess.source.path=c")


@given(st.lists(st.sampled_from(re.findall(r"\w+|\s+|.", FULL) + list("&*!|>'\"?#") + ["<<", "- "]), max_size=40))
def test_any_text_is_a_config_or_a_config_error(load, pieces):
    try:
        assert load("dataset: d\n" + "".join(pieces)).dataset.name
    except ConfigError as error:
        message = str(error)
    else:
        return
    assert "job.yaml" in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- 1\n" * 950_000, r":250000: more than 250,000 keys and values"),
        ("dataset: d\na: " + "[" * 1_000_000, r":2: more than 32 levels"),
        ("".join(f"{' ' * level}a:\n" for level in range(40)), r":33: more than 32 levels"),
        (f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 50}]", r":2: .* 40.0 MB of text once the YAML aliases are expanded"),
    ],
    ids=["a flat list", "brackets", "indentation", "aliases of a long text"],
)
def test_yaml_past_a_limit_is_refused_before_it_is_built(load, monkeypatch, text, message):
    monkeypatch.delattr("yaml.compose")
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("pipeline.fields=" + "[" * 40, "more than 32 levels"),
        ("a." * 40 + "a=1", "more than 32 levels"),
        ("dataset=" + "x" * 4_000_001, "is larger than 4.0 MB"),
        ("pipeline.seed=" + "x" * 100_000, "valid integer"),
        ("pipeline.fields=[" + "[]," * 500 + "]", "and 480 more"),
    ],
    ids=["brackets", "keys", "size", "a long value", "many faults"],
)
def test_an_override_has_the_same_limits_and_a_short_message(load, assignment, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(FULL, assignment)
    assert len(str(raised.value)) < 10_000


def test_a_long_list_of_ids_is_read_as_a_short_one_is(load):
    ids = [f"{number:08}" for number in range(10_000)]
    text = "dataset: d\npreprocess:\n  splits:\n    test:\n" + "".join(f"    - {each}\n" for each in ids)
    assert load(text).preprocess.splits.patterns == {"test": ids}
    with pytest.raises(ConfigError, match=":10005: unknown key `pipline`"):
        load(text + "pipline:")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("images: {id}/*_t1.nii.gz", 'put it in quotes: "{id}/*_t1.nii.gz"'),
        ("images: [{id}/t1.nii, {id}/t2.nii]", 'put it in quotes: "{id}/t1.nii"'),
        ("images: [a/{id}_t1.nii]", 'put it in quotes: "a/{id}_t1.nii"'),
        ("labels: *.nii", 'put it in quotes: "*.nii"'),
        ("labels: **/seg.nii", 'put it in quotes: "**/seg.nii"'),
        ("labels: *_seg", 'put it in quotes: "*_seg"'),
        ("audio: {id}", "in quotes"),
        ("id_pattern: {speaker}", "YAML reads {speaker} as a mapping; put it in quotes"),
    ],
)
def test_a_pattern_without_quotes_is_told_to_have_them(load, line, advice):
    with pytest.raises(ConfigError, match=r"job\.yaml:5: .*" + re.escape(advice)):
        load(f"dataset: d\npreprocess:\n  source:\n    path: p\n    {line}\n")
    with pytest.raises(ConfigError, match=r"^--set .*" + re.escape(advice)):
        load(FULL, "preprocess.source." + line.replace(": ", "=", 1))


@pytest.mark.parametrize(
    ("settings", "offered", "not_offered"),
    [
        ("preprocess: {kind: speech}\npipeline: {patches: 8}", "`batch`", "`patch`"),
        ("preprocess: {kind: speech}\npipeline: {agents: 2}", "The keys here are", "environment|patch| window,"),
        ("preprocess: {speech: {mels: 40}}\npipeline: {augment: [flips]}", "spec_augment", "flip\\b"),
        ("preprocess: {source: {images: i}}\npipeline: {augment: [nois]}", "gaussian_noise", "`noise`| noise,"),
        ("pipeline: {window: {length: 4}, mels: 80}", "The keys here are", "speech|patch"),
        ("pipeline: {patch: {size: 8}, delta: 2}", "The keys here are", "deltas"),
        ("pipeline: {delta: 2}", "Did you mean `deltas`? It is for speech data.", "volume"),
        ("pipeline: {shufle: no}", "Did you mean `shuffle`?", "It is for"),
    ],
)
def test_no_key_of_another_kind_of_data_is_offered(load, settings, offered, not_offered):
    with pytest.raises(ConfigError, match=re.escape(offered)) as raised:
        load(f"dataset: d\n{settings}")
    assert not re.search(not_offered, str(raised.value).partition("unknown key")[2].partition(". ")[2])


def test_a_built_dataset_says_which_keys_to_offer(load, stored):
    with pytest.raises(ConfigError, match=r"Did you mean `deltas`\?$"):
        load(f"dataset: {stored()}\npipeline: {{delta: 2}}")
    with pytest.raises(ConfigError, match=r"Did you mean `batch`\?$"):
        load(f"dataset: {stored()}\npipeline: {{patchh: 2}}")
