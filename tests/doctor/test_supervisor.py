import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from feedline.doctor import channel, supervisor
from feedline.doctor.channel import ScriptProgress
from feedline.doctor.time_limits import TimeLimits, Usage, usage_of
from tests.support import cli_in_process, eventually

PRELUDE = """import functools, os, signal, subprocess, sys, time
from feedline.doctor import channel, findings
def finish(): channel.finish(findings.Diagnosis("unknown", [], {}, None, 0.25, None, None, None))
ready = functools.partial(os.mkdir, "ready")  # It has no frame, so it is never the line that hangs.
def note(pid): os.write(os.open("pids", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"%d " % pid)
note(os.getpid())
"""
# It has a session of its own, no marker in its environment, and no parent.
DAEMON = """
if not (middle := os.fork()):
    note(subprocess.Popen(["sleep", "200"], start_new_session=True, env={"PATH": os.defpath}).pid)
    os._exit(0)
os.waitpid(middle, 0)
"""


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Project:
    def __init__(self, root, temporary):
        self.root = root
        self.temporary = temporary
        self.script = root / "träin.py"

    def write(self, *parts):
        self.script.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))

    def line(self, mark):
        lines = self.script.read_text().splitlines()
        return f"{self.script}:{next(number for number, line in enumerate(lines, 1) if mark in line)}"

    def run(self, *arguments, status):
        result = cli_in_process("doctor", *arguments or [self.script.name], status=status, cwd=self.root)
        assert self.is_clean()
        return result

    def start(self, *arguments):
        command = [sys.executable, "-m", "feedline", "doctor", self.script.name, *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.root, text=True, **pipes)

    def is_clean(self):
        pids = map(int, (self.root / "pids").read_text().split())
        return not any(map(lives, pids)) and not list(self.temporary.glob("feedline-doctor-*"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    # Not below `tmp_path`: the path of a fork server's socket may have 107 bytes at most.
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setattr("tempfile.tempdir", None)
        yield Project(tmp_path, Path(temporary))


@pytest.mark.slow
def test_the_script_runs_as_under_python_and_nothing_of_it_runs_afterwards(project):
    project.write(
        """
        import atexit, multiprocessing
        class Dataset:
            def load(self):
                print("loaded")
        if __name__ == "__main__":
            print(sys.argv, sys.path[0], __file__, os.getcwd(), input(), os.getsid(0) == os.getpid())
            for method in ("spawn", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=Dataset().load)
                worker.start()
                worker.join()
            lock = multiprocessing.get_context("spawn").Lock()
            print("semaphore", lock._semlock.name)
            (channel.temporary_folder() / "profile").touch()
            atexit.register(ready)
            try:
                finish()
            finally:
                ready()
        """
    )
    doctor = project.start("--timeout", "1e-9", "--json", "--loop=x", "-v", "--", "--json", "--")
    stdout, stderr = doctor.communicate("typed\n")
    assert json.loads(stdout)["step_seconds"] == 0.25
    argv = [project.script.name, "--timeout", "1e-9", "--loop=x", "-v", "--json", "--"]
    *lines, semaphore = stderr.splitlines()
    assert lines == [f"{argv} {project.root} {project.script} {project.root} typed True", "loaded", "loaded"]
    assert not os.path.exists(f"/dev/shm/sem.{semaphore.partition('/')[2]}")
    assert not (project.root / "ready").exists()
    assert project.is_clean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "status", "message"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("sys.exit(3)", 1, "exited with 3"),
        ("channel.progress(); os._exit(0)", 2, "exited with 0 during the measurement"),
        ("import ctypes; ctypes.string_at(0)", 1, "SIGSEGV before any training step at {}."),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "out of memory"),
    ],
)
def test_an_early_end_is_explained_and_ends_a_daemon_too(project, end, status, message):
    project.write(DAEMON, end)
    result = project.run(status=status)
    assert message.format(project.line(end)) in result.stderr
    assert result.stdout == ""


@pytest.mark.slow
def test_a_fork_ends_as_usual_and_its_diagnosis_stops_its_parent(project):
    project.write(
        """
        if not os.fork():
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        if not os.fork():
            note(os.getpid())
            finish()
        os.wait()
        ready()
        """
    )
    assert project.run(status=0).stdout.startswith("unknown")
    assert not (project.root / "ready").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "message"),
    [
        ("ready(); sum(range(10**15))  # main", "made no training step in 0.2 s, and was stopped at {main}. If"),
        (
            """
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            if not os.fork():
                note(os.getpid()); signal.sigwait([signal.SIGUSR1]); ready(); time.sleep(200)  # worker
            channel.progress(); os.killpg(0, signal.SIGUSR1); os.wait()  # main
            """,
            "no further step in 0.2 s, and was stopped at {main}. A worker was at {worker}.",
        ),
    ],
    ids=["holding the GIL", "in a worker"],
)
def test_a_hang_is_stopped_and_its_line_named(project, monkeypatch, hang, message):
    # On a busy machine, even the imports could outlast a short limit.
    exceeded = TimeLimits.exceeded
    monkeypatch.setattr(TimeLimits, "exceeded", lambda *call: (project.root / "ready").exists() and exceeded(*call))
    monkeypatch.setattr(supervisor, "_WORKER_DUMP_SECONDS", 30)
    project.write(hang)
    stderr = project.run("--timeout", "0.2", project.script.name, status=1).stderr
    lines = {mark: project.line(f"# {mark}") for mark in ("main", "worker") if mark in hang}
    assert message.format(**lines) in stderr
    assert "--timeout SECONDS" in stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_command_ends_the_script_and_no_other_process(project, number):
    project.write(DAEMON, "signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); time.sleep(200)")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=project.root) as bystander:
        # A child inherits the ignoring of a signal, as under nohup, but no handler.
        handlers = {each: signal.signal(each, lambda *call: None) for each in (signal.SIGINT, signal.SIGHUP)}
        doctor = project.start()
        for each, handler in handlers.items():
            signal.signal(each, handler)
        eventually((project.root / "ready").exists, 120)
        doctor.send_signal(number)
        _, stderr = doctor.communicate()
        assert bystander.poll() is None
    if number == signal.SIGKILL:
        eventually(project.is_clean)
    else:
        assert (doctor.returncode, "was stopped by" in stderr, project.is_clean()) == (128 + number, True, True)


@pytest.mark.slow
def test_the_marker_finds_an_orphan_if_the_reaper_is_killed(project, monkeypatch):
    monkeypatch.setattr(TimeLimits, "exceeded", lambda *call: (project.root / "watched").touch())
    daemon = DAEMON.replace(', env={"PATH": os.defpath}', "")
    wait = "while not os.path.exists('watched'): time.sleep(0.01)\n"
    project.write(daemon, wait, "os.kill(os.getppid(), signal.SIGKILL); time.sleep(200)")
    assert "SIGKILL" in project.run(status=1).stderr


def stopped_at(timeout, at):
    """The second at which the limits stop a script. `at` gives its progress and usage at any second."""
    limits = TimeLimits(timeout)
    return next((now for now in range(5000) if limits.exceeded(now, *at(now))), None)


@pytest.mark.parametrize(
    ("timeout", "at", "expected"),
    [
        (None, lambda now: (ScriptProgress(0, False), Usage(0.001 * now, 0)), 60),
        (None, lambda now: (ScriptProgress(0, True), Usage(0, min(now, 1000))), 1060),
        (None, lambda now: (ScriptProgress(0, False), Usage(0.1 * now, 0)), 600),
        (None, lambda now: (ScriptProgress(min(now, 100), False), Usage(0, now)), 700),
        (None, lambda now: (ScriptProgress(0, True), Usage(now, 0)), None),
        (None, lambda now: (ScriptProgress(now // 50, False), Usage()), None),
        (30, lambda now: (ScriptProgress(0, True), Usage(now, 0)), 30),
        (90, lambda now: (ScriptProgress(min(now, 10), False), Usage()), 100),
        (0, lambda now: (ScriptProgress(0, False), Usage()), None),
    ],
)
def test_the_time_limits(timeout, at, expected):
    assert stopped_at(timeout, at) == expected


@pytest.mark.slow
def test_keras_lifts_the_limit_on_a_busy_script_until_its_first_step(project, monkeypatch):
    def exceeded(self, now, progress, usage):
        if progress.preparing:
            (project.root / "seen").touch()
        return "stepped" if progress == (1, False) else None

    monkeypatch.setattr(TimeLimits, "exceeded", exceeded)
    (project.root / "keras.py").write_text("from unittest.mock import Mock\ndef __getattr__(name): return Mock()")
    project.write(
        "import keras\nwhile not os.path.exists('seen'): time.sleep(0.01)\nchannel.progress(); time.sleep(200)"
    )
    assert "stepped" in project.run(status=1).stderr


def test_computing_and_writing_count_as_usage(tmp_path):
    before = usage_of([psutil.Process()])
    (tmp_path / "file").write_bytes(bytes(1000))
    assert usage_of([psutil.Process()]).io_bytes >= before.io_bytes + 1000
    assert before.cpu_seconds > 0


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(value):
    assert "--timeout" in cli_in_process("doctor", "--timeout", value, "train.py", status=2).stderr


def test_the_commands_own_options_go_before_the_script(monkeypatch):
    calls = []
    monkeypatch.setattr(supervisor, "diagnose_script", lambda *call, **named: calls.append((call, named)) or sys.exit())
    cli_in_process("doctor", "--loop", "a.py:3", "--timeout=5", "./t.py", "--loop", "2", "--fit-only", "--", "--html")
    assert calls == [(("./t.py", ["--loop", "2", "--html"]), {"fit_only": True, "loop": "a.py:3", "timeout": 5})]
    assert "requires an argument" in cli_in_process("doctor", "--timeout", status=2).stderr


def test_without_a_supervisor_a_step_is_counted_nowhere():
    channel.progress()
    assert channel.temporary_folder() is None
