import functools
import shutil

import pytest

from tests.store.readers import write_dataset


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """A shared dataset of a kind."""
    write = functools.cache(functools.partial(write_dataset, tmp_path_factory.mktemp("sound")))
    return lambda kind, shard_format="arrow": write(kind, shard_format)


@pytest.fixture
def to_damage(sound, tmp_path):
    """A copy, which keeps the files' times, so that any write changes them."""
    return lambda kind, shard_format="arrow": shutil.copytree(sound(kind, shard_format), tmp_path / kind)
