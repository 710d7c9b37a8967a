import importlib.util
import shutil
import zipfile

import pytest

from tests.support import ROOT, python


def test_a_wheel_built_from_the_sdist_holds_every_module_and_runs(tmp_path, corpus):
    project = tmp_path / "project"
    for folder in ("feedline", "preprocess"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, project)
    assert built.returncode == 0, built.stdout + built.stderr

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    modules = {path.relative_to(project).as_posix() for path in project.rglob("*.py")}
    assert packed == {f"feedline/{name.removeprefix('feedline/')}" for name in modules} | {"feedline/py.typed"}

    script = (
        "import sys, feedline, feedline.preprocess.job as job;"
        "config = {'dataset': 'out', 'preprocess': {'source': sys.argv[1]}};"
        "print(len(feedline.DatasetBuilder(config).prepare()), job.__file__)"
    )
    assert (
        python("-c", script, corpus, cwd=tmp_path / "site").stdout == f"35 {tmp_path}/site/feedline/preprocess/job.py\n"
    )


@pytest.mark.parametrize("folder", ["tests", "scripts", "configs", "docs", "feedline"])
def test_only_preprocess_is_taken_from_beside_the_package(folder):
    assert importlib.util.find_spec("feedline.preprocess.job")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"feedline.{folder}")
