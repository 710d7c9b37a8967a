import re
import shlex
import shutil
from textwrap import indent

import nibabel
import numpy as np
import pytest

import feedline
from feedline.doctor.checks import CHECKS
from tests.pretrained import WHISPER, processor_of
from tests.support import ROOT, build, cli, cli_in_process, epoch_of, needs, python, python_in_process, write_audio
from tests.volumes import write_nifti, write_scans


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, folder, afterwards, run=python_in_process):
    """Each page has a namespace of its own. With `run=python` it has a process too."""
    (folder / "page.py").write_text("\n".join([*blocks(page, "python"), afterwards]))
    result = run(folder / "page.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_commands(page, folder):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("feedline "):
            run = cli if line.startswith("feedline demo") else cli_in_process
            run(*shlex.split(line, comments=True)[1:], cwd=folder)


@pytest.fixture
def project(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "LibriSpeech/dev-clean")
    (tmp_path / "config.yaml").write_text(blocks("README.md", "yaml")[0])
    return tmp_path


def test_the_readme_runs(project):
    assert run_page("README.md", project, "print(features.shape[-1])", run=python).endswith("80\n")


def test_the_getting_started_page_runs(tmp_path):
    page = "docs/getting-started.md"
    (tmp_path / "config.yaml").write_text(blocks(page, "yaml")[0])
    run_commands(page, tmp_path)
    assert (tmp_path / "batch.png").exists()
    assert "69 steps" in run_page(page, tmp_path, "")


def test_the_preprocessing_page_runs(project):
    page = "docs/preprocessing.md"
    (project / "config.yaml").write_text(blocks(page, "yaml")[0])
    run_commands(page, project)
    assert (project / "out.png").exists()
    assert run_page(page, project, "").startswith("35 ")


def test_the_fields_page_runs(tmp_path):
    page = "docs/fields.md"
    rows = ["path,word,speaker,accent,age"]
    for number in range(60):
        write_audio(tmp_path / f"clips/{number}.wav")
        word, accent = ["yes", "yes", "no", "stop"][number % 4], ["us", "england", "india"][number % 3]
        rows.append(f"clips/{number}.wav,{word},s{number // 6},{accent},{15 + number}")
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    (tmp_path / "config.yaml").write_text(blocks(page, "yaml")[0])
    assert run_page(page, tmp_path, "print(classes)").endswith("['no', 'stop', 'yes']\n")
    run_commands(page, tmp_path)


def test_the_training_page_runs(project):
    needs("tensorflow")
    assert run_page("docs/training.md", project, "print(state['epoch'])").endswith("2\n")


def test_the_backends_page_runs(project):
    needs("tensorflow")
    needs("torch")
    assert run_page("docs/backends.md", project, "print(type(features).__name__)").endswith("Tensor\n")


def test_the_meters_page_runs(project):
    assert "100 steps" in run_page("docs/meters.md", project, "")
    assert (project / "runs/first/train.prom").exists()


def test_the_page_on_slow_training_runs_and_has_every_code(tmp_path):
    needs("tensorflow")
    assert run_page("docs/slow.md", tmp_path, "print(diagnosis.step_seconds > 0)").endswith("True\n")
    assert set(re.findall(r"^## (.*)", (ROOT / "docs/slow.md").read_text(), re.MULTILINE)) == set(CHECKS)


def test_the_speech_page_runs(project):
    (project / "config.yaml").write_text(blocks("docs/speech.md", "yaml")[0])
    write_audio(project / "recording.flac")
    assert run_page("docs/speech.md", project, "print(features.shape)").endswith("(26, 80)\n")


def test_the_series_page_runs(tmp_path):
    (tmp_path / "readings.csv").write_text("load,OT\n" + "\n".join(f"1,{row}" for row in range(600)))
    (tmp_path / "config.yaml").write_text(blocks("docs/series.md", "yaml")[0])
    assert run_page("docs/series.md", tmp_path, "print(round(degrees[0, -1, 0]))") == "599\n"


def test_the_page_on_own_code_runs(tmp_path):
    assert run_page("docs/code.md", tmp_path, "print(round(steps[0, lengths[0] - 1, 0] / lengths[0]))") == "1\n"


def test_the_volumes_page_runs(tmp_path):
    shutil.rmtree(write_scans(tmp_path / "scans")["path"] / "landmarks")
    (tmp_path / "config.yaml").write_text(
        blocks("docs/volumes.md", "yaml")[0].replace("preprocess:", "preprocess:\n  max_rejected: 50%")
    )
    assert run_page("docs/volumes.md", tmp_path, "print(mm.shape)").endswith("(1, 3)\n")


@pytest.mark.slow
def test_the_segmentation_page_runs(tmp_path):
    needs("monai")
    page = "docs/segmentation.md"
    shutil.rmtree(write_scans(tmp_path / "scans", count=10)["path"] / "landmarks")
    shutil.copy(tmp_path / "scans/images/s0.nii", tmp_path / "new_patient.nii")
    (tmp_path / "config.yaml").write_text(blocks(page, "yaml")[0])
    run_commands(page, tmp_path)
    run_page(page, tmp_path, "")
    assert len(list(tmp_path.glob("predictions/s?.nii.gz"))) == 2
    saved = nibabel.load(tmp_path / "predictions/new_patient.nii.gz")
    assert saved.shape == nibabel.load(tmp_path / "new_patient.nii").shape[:3]


@pytest.mark.slow
def test_whisper_is_fine_tuned_and_resumes_with_the_same_weights_and_wav2vec2_trains(project):
    page = "docs/pretrained.md"
    load = needs("safetensors.numpy").load_file
    processor_of(WHISPER)
    for block in blocks(page, "yaml") + blocks(page, "python"):
        (project / block.split()[1]).write_text(block)

    def loss_after(script):
        result = python_in_process(project / script, cwd=project)
        assert result.returncode == 0, result.stderr
        return float(re.findall(r"'eval_loss': '?([\d.]+)", result.stdout)[-1])

    checkpoints = project / "whisper-run"
    loss = loss_after("train_whisper.py")
    (checkpoints / "checkpoint-4").rename(project / "unbroken")
    assert loss_after("train_whisper.py") == loss
    halfway, unbroken, resumed = (
        load(folder / "model.safetensors")["model.decoder.layers.0.fc1.weight"]
        for folder in (checkpoints / "checkpoint-2", project / "unbroken", checkpoints / "checkpoint-4")
    )
    np.testing.assert_array_equal(resumed, unbroken)
    assert (halfway != unbroken).any()
    assert loss_after("train_wav2vec2.py") > 0


def test_the_icefall_page_runs_and_lists_the_presets_steps(project):
    page = "docs/icefall.md"
    write_audio(project / "musan/noise.wav")
    (project / "config.yaml").write_text(blocks(page, "yaml")[0])
    run_commands(page, project)
    assert run_page(page, project, "print(features.shape[2])").endswith("80\n")
    (project / "steps.yaml").write_text(
        re.sub(" *augment:.*\n", "", blocks(page, "yaml")[0]) + indent(blocks(page, "yaml")[1], "  ")
    )
    preset, listed = (feedline.DatasetBuilder(project / name).pipeline() for name in ("config.yaml", "steps.yaml"))
    assert epoch_of(preset) == epoch_of(listed)


@pytest.mark.slow
def test_the_keyword_model_learns(real_data, tmp_path):
    needs("torch")
    for path in (real_data / "spoken-digits").rglob("[0-3]_*_?.wav"):
        (tmp_path / "keywords" / path.name[0]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "keywords" / path.name[0])
    (tmp_path / "config.yaml").write_text(blocks("docs/clips.md", "yaml")[0])
    assert int(re.search(r"accuracy: (\d+)%", run_page("docs/clips.md", tmp_path, ""))[1]) > 60


def test_the_dqn_page_runs(scans, tmp_path):
    needs("tensorflow")
    small = "environment: {crop: 3, max_steps: 5}\ndqn: {filters: [2], kernels: [1], dense: []}"
    (tmp_path / "config.yaml").write_text(f"dataset: {scans()}\n{small}")
    assert run_page("docs/dqn.md", tmp_path, "print(len(errors_mm), int(model.updates.numpy()))").endswith("2 151\n")


def test_the_format_page_runs(corpus, tmp_path):
    needs("tensorflow")
    build(corpus, tmp_path / "shards")
    build(corpus, tmp_path / "records", format="tfrecord")
    voxels = np.random.default_rng(0).integers(0, 999, (40, 33, 35)).astype(np.float32) / 7
    build(write_nifti(tmp_path / "scan.nii", voxels), tmp_path / "tiles", volume={"compress": True})
    printed = run_page("docs/format.md", tmp_path, "np.save('tile.npy', tile); print(len(table), features.shape[1])")
    assert printed.endswith("35 80\n")
    np.testing.assert_array_equal(np.load(tmp_path / "tile.npy"), voxels[32:, :32, :32, None])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors_of(path)):
            broken.append(f"{target}#{anchor}")
    assert not broken
