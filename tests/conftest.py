import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import build, write_librispeech
from tests.volumes import write_scans

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEEDLINE_TEST_DATA"):
        pytest.skip("needs real recordings: set FEEDLINE_TEST_DATA (see docs/development.md)")
    return Path(os.environ["FEEDLINE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def _corpus_and_truth(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    return root, write_librispeech(root, speakers=5, each=7)


@pytest.fixture(scope="session")
def truth(_corpus_and_truth):
    return _corpus_and_truth[1]


@pytest.fixture
def corpus(_corpus_and_truth, tmp_path):
    """35 utterances of 5 speakers, to change at will."""
    return shutil.copytree(_corpus_and_truth[0], tmp_path / "corpus")


@pytest.fixture(scope="session")
def stored(_corpus_and_truth, tmp_path_factory):
    """The corpus as a shared dataset of several shards, with 28 examples to train on and speaker 5 to validate."""
    root = tmp_path_factory.mktemp("datasets")

    def get(store="logmel", shard_format="arrow"):
        out = root / f"{store}-{shard_format}"
        if not out.exists():
            options = {"format": shard_format, "shard_size": "150kB", "splits": {"validation": "5-*"}}
            build(_corpus_and_truth[0], out, speech={"store": store}, **options)
        return out

    return get


@pytest.fixture
def own_copy(stored, tmp_path):
    """The same, to damage."""
    return lambda *arguments: shutil.copytree(stored(*arguments), tmp_path / "copy")


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """Six volumes with labels and landmarks as a shared dataset of several shards; s4 and s5 are for validation."""
    root = tmp_path_factory.mktemp("scans")

    def get(dtype="uint8", channels=1, shard_format="arrow"):
        out = root / f"{dtype}-{channels}-{shard_format}"
        if not out.exists():
            source = write_scans(out.with_suffix(".source"), channels=channels)
            options = {"format": shard_format, "shard_size": "40kB", "splits": {"validation": "s[45]"}}
            build(source, out, volume={"dtype": dtype}, **options)
        return out

    return get


@pytest.fixture(params=["mapped", "read"])
def either_way_of_reading(request, monkeypatch):
    if request.param == "read":
        monkeypatch.setattr("feedline.store.files._worth_mapping", lambda *_: False)
