import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from feedline.preprocess.spill import containers
from tests import slow_list
from tests.s3 import S3Server
from tests.support import ROOT, build, namespace, write_librispeech
from tests.volumes import write_scans

pytest_plugins = ["tests.gpu_runs"]

# Two CPU devices take the place of accelerators. Frameworks that share a GPU must not each claim all its memory.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# The tests' corpora are tiny. With this, listing them goes through the disk as it does for millions of examples.
containers.ITEMS_IN_MEMORY = 3

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before -m and -k leave tests out.
def pytest_collection_modifyitems(config, items):
    entries = slow_list.read_entries()
    config.stash[slow_list.COLLECTED] = [item.nodeid for item in items]
    for item in items:
        if entries.intersection(slow_list.names_of(item.nodeid)):
            item.add_marker(pytest.mark.slow)


def pytest_ignore_collect(collection_path, config):
    """The quick run does not even import a file that is slow as a whole."""
    if config.option.markexpr == "not slow" and collection_path in {ROOT / each for each in slow_list.read_entries()}:
        return True
    return None


@pytest.fixture(scope="module", autouse=True)
def _collect_only_this_files_objects():
    """The frameworks leave millions of objects, and each full collection would take a second to look through them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TF_CONFIG", "SLURM_", "OMPI_", "PMI_", "MPI_", "MV2_")
    for name in [name for name in os.environ if name.startswith(launchers)]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session", autouse=True)
def _two_tensorflow_cpus():
    """This can be set only before TensorFlow starts. Test modules have imported it by now, if they use it."""
    if tf := sys.modules.get("tensorflow"):
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)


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


@pytest.fixture
def job(tmp_path):
    """Runs Python commands side by side in a network with only a loopback, and returns the JSON files they leave."""
    alone = namespace("--net")

    def run(*commands):
        command = [*alone, sys.executable, ROOT / "tests/loopback.py", json.dumps(commands, default=str)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        direct = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        result = subprocess.run(command, cwd=tmp_path, env=direct, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?.json"))]

    return run


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, S3Server(tmp_path_factory.mktemp("s3"), patch) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
