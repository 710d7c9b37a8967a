import json
import os

import pytest

from feedline.doctor import supervisor
from feedline.doctor.findings import Diagnosis, Finding, StepPart, Trial
from feedline.doctor.page import write_page
from tests.metrics.test_recording import Page
from tests.support import cli_in_process

ODD = "<img src=x onerror=f()>&amp;\"'`a`\x1b\udcff"
SHOWN = "<img src=x onerror=f()>&amp;\"'`a`\\x1b\\udcff"
BARE = Diagnosis("unknown", [], {}, None, 0.25, None, None, None)


def test_the_page_has_the_whole_diagnosis_and_keeps_text_as_text(tmp_path):
    findings = [
        Finding("input-bound", 0.025, f"evidence {ODD}", f"fix {ODD}", f"where {ODD}", 2.5, gain_measured=True),
        Finding("padding", 0.01, "Half is padding.", "Use buckets.", gain=1.5),
    ]
    diagnosis = Diagnosis(
        *("input-bound", findings, {"slow-op": f"reason {ODD}"}, 0.03, 0.012, 0.037, 0.68, 3.1),
        breakdown=[StepPart(f"layer {number} {ODD}", 0.05, 0.021) for number in range(20)],
        trials=[Trial(f"trial {ODD}", 0.93)],
        gpu_findings=[Finding("cpu-fallback", 0, f"kernel {ODD}", "Cast it.")],
        loop=f"loop {ODD}",
    )
    write_page(tmp_path / "page.html", f"script {ODD}", diagnosis)
    page = Page(tmp_path / "page.html")
    assert page.text.startswith("The model waits for its input")
    for label in ("script", "loop", "evidence", "fix", "where", "reason", "layer 19", "trial", "kernel"):
        assert f"{label} {SHOWN}" in page.text
    for fact in ("68%", "37.00", "2.50 times as fast (measured)", "1.50 times as fast (estimated", "2.1%", "0.93"):
        assert fact in page.text
    assert not page.tags & {"script", "img", "link", "code"}
    assert "default-src 'none'" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("arguments", [("--html", "p.html", "train.py"), ("train.py", "--html=p.html")])
def test_the_option_works_in_either_place_and_leaves_stdout_to_json(tmp_path, monkeypatch, arguments):
    monkeypatch.setattr(supervisor, "diagnose_script", lambda *call, **named: BARE)
    assert json.loads(cli_in_process("doctor", *arguments, "--json", cwd=tmp_path).stdout) == BARE.to_dict()
    assert all(words in Page(tmp_path / "p.html").text for words in ("not measured", "No findings."))


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("train.py", 2, "the script itself"),
        ("link.html", 2, "the script itself"),
        ("notes.txt", 2, "ends in .html"),
        ("folder.html", 2, "a folder"),
        ("pipe.html", 2, "no plain file"),
        ("absent/page.html", 3, "No such file"),
        ("x" * 300 + ".html", 3, "too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_place_is_refused_before_the_script_runs(tmp_path, name, status, message):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    (tmp_path / "link.html").symlink_to("train.py")
    (tmp_path / "folder.html").mkdir()
    os.mkfifo(tmp_path / "pipe.html")
    assert message in cli_in_process("doctor", "train.py", "--html", name, status=status, cwd=tmp_path).stderr
    assert not (tmp_path / "ran").exists()


def test_without_a_diagnosis_no_page_is_made_or_changed(tmp_path):
    (tmp_path / "old.html").write_text("earlier")
    for name in ("old.html", "new.html"):
        cli_in_process("doctor", "absent.py", "--html", name, status=2, cwd=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "earlier"}
