import json

import pytest

from tests.support import cli, needs

SCRIPT = """
import atexit, os, pathlib, sys
os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy as np, neighbour
print("chatter", sys.argv[1:], __name__)
os.system("echo native chatter")
atexit.register(pathlib.Path("at-exit").touch)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((320, 4), "float32")
try:
    {}
finally:
    model.save("finally.keras")
"""


@pytest.fixture
def script(tmp_path):
    needs("keras")
    needs("torch")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/neighbour.py").touch()

    def run(line, *arguments):
        (tmp_path / "project/train.py").write_text(SCRIPT.format(line))
        result = cli("doctor", "project/train.py", *arguments, cwd=tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == ["project"]
        return result

    return run


def test_it_stops_at_fit_with_only_json_on_stdout_and_nothing_saved(script):
    before = "model.predict(x[:1]); [model(x).sum().backward() for row in x[:9]]"
    line = f"{before}; model.fit(x, x[:, 0], 16, callbacks=[keras.callbacks.ModelCheckpoint('m.keras')])"
    result = script(line, "--epochs", "3", "--json", "-v", "--fit-only", "--", "--json")
    found = json.loads(result.stdout)
    assert found["together_seconds"] > 0
    assert "jit_compile=True" in found["not_made"]["not-compiled"]
    assert "chatter ['--epochs', '3', '-v', '--json'] __main__" in result.stderr
    assert "native chatter" in result.stderr


# The doctor ends its process at the first call, so each line gets a fork. They share ten seconds of imports.
EACH_IN_A_FORK = """import json, tempfile
    outcomes = []
    for line in {!r}:
        with tempfile.TemporaryFile("w+") as errors:
            if not (child := os.fork()):
                os.dup2(errors.fileno(), 2)
                exec(line)
                os._exit(99)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            errors.seek(0)
            outcomes.append((status, errors.read()))
    print(json.dumps(outcomes), flush=True)
    model.train_on_batch(x, x[:, 0])"""


def test_what_cannot_be_diagnosed_is_explained_and_train_on_batch_is_diagnosed_without_its_input(script):
    refused = [
        ("import torch; list(map(torch.optim.SGD(model.parameters()).step, [None] * 999))", 2, "cannot reach"),
        ("import torch; torch.multiprocessing.spawn(print, nprocs=2)", 2, "trains in 2 processes"),
        ("model.fit(x[:, :3], x[:, 0])", 1, "fails in fit, at line 18: ValueError"),
    ]
    result = script(EACH_IN_A_FORK.format([line for line, _, _ in refused]))
    outcomes = json.loads(next(line for line in result.stderr.splitlines() if line.startswith("[[")))
    for (status, errors), (line, wanted, message) in zip(outcomes, refused, strict=True):
        assert (status, message in errors) == (wanted, True), (line, errors)
    assert result.stdout.startswith("unknown")
    assert "input-bound: train_on_batch shows only one batch" in result.stdout


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (None, 2, "train.py does not exist"),
        ("print('hello')", 2, "no training loop was found in it. Mark its training loop with `feedline doctor --loop"),
        ("\nopen('data.csv')", 1, "at line 2: FileNotFoundError"),
        ("def (", 1, "SyntaxError"),
        ("import argparse; p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()", 1, "exited with 2"),
    ],
)
def test_a_script_that_never_gets_to_fit(tmp_path, content, status, message):
    if content:
        (tmp_path / "train.py").write_text(content)
    result = cli("doctor", "--json", tmp_path / "train.py", status=status)
    assert (result.stdout, message in result.stderr) == ("", True)
