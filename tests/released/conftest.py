import shutil

import pytest


@pytest.fixture
def copy_of(tmp_path):
    """For anything that may write, as `verify` and `report` do."""
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")
