"""Finding a loop and cutting it into input and step. The scripts report their gradients themselves, with `train`."""

import itertools
import sys
import textwrap

import numpy as np
import pytest

import feedline
from feedline.doctor.loops.events import Event, Events
from feedline.doctor.loops.finder import LoopFinder, marked_loop
from feedline.doctor.loops.own_loop import OwnLoop
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.timing import Stopwatch


class Found(BaseException):
    pass


def fail(error):
    sys.settrace(None)  # The real one ends the process.
    raise error


@pytest.fixture
def loop_of(tmp_path):
    """Runs a script until the finder stops it. `trained` is what `train` got, and `log` is the script's."""

    def find(source, mark=None, has_optimizer=False):
        (path := tmp_path / "train.py").write_text(textwrap.dedent(source).lstrip("\n"))
        events, trained, log = Events(), [], []
        events.has_torch_optimizer = has_optimizer

        def between_steps(running):
            raise Found(OwnLoop(running, events, WriteGuard()))

        def send(event, *values):
            trained.extend(np.asarray(value).tolist() for value in values)
            events._send(event)
            return np.zeros(())

        # Not a function of this file, which would count as one of the user's.
        names = {"train": eval("lambda *values: send(Event('torch'), *values)", {"send": send, "Event": Event})}
        names["update"] = lambda: send(Event("torch", is_update=True))
        names |= {"np": np, "log": log, "data": [np.array([number]) for number in range(4)], "__name__": "__main__"}
        finder = LoopFinder(events, training=lambda: None, found=lambda: None, between_steps=between_steps, fail=fail)
        tracer = sys.gettrace()
        try:
            finder.watch_for(marked_loop(path, mark)) if mark else finder.watch()
            with pytest.raises(Found) as stop:
                exec(compile(path.read_text(), str(path), "exec"), names)
        finally:
            sys.settrace(tracer)
        loop = stop.value.args[0]
        assert "saved" not in log
        trained.clear()
        log.clear()
        loop.trained, loop.log = trained, log
        return loop

    return find


@pytest.fixture(autouse=True)
def _this_file_is_a_library(monkeypatch):
    from feedline.doctor.loops import body, finder, own_loop

    for module in (body, finder, own_loop):
        monkeypatch.setattr(module, "is_users", lambda filename: filename.endswith("train.py"))


def steps(count):
    return Stopwatch(0, min_steps=count, max_seconds=1e9)


def line_of(loop):
    return int(loop.where.rpartition(":")[2])


SAME_LOOP = {
    "for": "for x in data:\n    train(x)",
    "epochs": "for epoch in range(2):\n    for number, x in enumerate(data):\n        train(x)",
    "function": "def main(rows):\n    for x in rows:\n        train([each for each in x if rows])\nmain(data)",
    "called step": "def step(x):\n    return train(x)\nfor x in data:\n    loss = step(x)",
    "generator object": "batches = (x for x in data)\nfor x in batches:\n    train(x)",
    "next": "it = iter(data)\nfor step in range(99):\n    x = next(it)\n    train(x)",
    "next as an argument": "it = iter(data)\nwhile True:\n    train(next(it))",
    "next after a call": "it = iter(data)\nwhile True:\n    train(*list(), next(it))",
    "slices": "rows = np.arange(4)\nfor start in range(4):\n    x = rows[start : start + 1]\n    train(x)",
    "comprehension": "def main():\n    rows = data\n    return [train(x) for x in rows]\nmain()",
    "generator expression": "total = sum(train(x) for x in data)",
    "one step, then break": "for number, x in enumerate(data):\n    train(x)\n    if number >= 0:\n        break",
    "one step, then return": "def main():\n    for x in data:\n        train(x)\n        return\nmain()",
    "exit": "for x in data:\n    train(x)\n    raise SystemExit",
    "a loop that yields": "def losses():\n    for x in data:\n        yield train(x)\nlist(losses())",
    "skipped batches": "for x in [None, *data]:\n    if x is None:\n        continue\n    y = x + 0\n    train(y)",
    "warm-up first": "for _ in range(3):\n    train(9)\nfor x in data:\n    train(x)",
    "a limit before the batch": """
        it = iter(data)
        step = 0
        while True:
            step += 1
            if step > 2:
                break
            x = next(it)
            train(x)
    """,
    "a function as an argument": """
        def get_batch(step):
            return data[step]
        for step in range(4):
            train(get_batch(step))
    """,
    "a progress bar": "from tqdm import tqdm\nbar = tqdm(enumerate(data))\nfor number, x in bar:\n    train(x)",
    "an attribute": """
        class Trainer:
            def run(self):
                self.batches = iter(data)
                while True:
                    train(next(self.batches))
        Trainer().run()
    """,
    "a closure": "def main():\n    step = lambda: train(x)\n    for x in data:\n        step()\nmain()",
    "private names and annotations": """
        class Trainer:
            __step = staticmethod(train)
            def run(self):
                for x in data:
                    loss: NotImported = self.__step(x)
        Trainer().run()
    """,
    "work after the last step": """
        for number, x in enumerate(data):
            train(x)
            if number >= 2:
                log.append("saved")
                break
    """,
    "an end that the data marks": """
        it = iter(data)
        while True:
            x = next(it, None)
            if x is None:
                break
            y = x + 0
            train(y)
    """,
    "iterator started again": """
        it = iter(data)
        for step in range(99):
            try:
                x = next(it)
            except StopIteration:
                it = iter(data)
                x = next(it)
            train(x)
    """,
}


@pytest.mark.parametrize("source", SAME_LOOP.values(), ids=SAME_LOOP)
def test_any_way_to_write_a_loop_gives_its_batches_without_end(loop_of, source):
    loop = loop_of(textwrap.dedent(source) + "\nlog.append('saved')")
    first, second = itertools.islice(loop.batches(), 2)
    assert loop.gives_data(first)
    assert loop.trained == []
    loop.run_cached([second], steps(3))
    loop.run_with_input(steps(9))
    assert loop.trained == [[1]] * 3 + [[0], [1], [2], [3]] * 2 + [[0]]
    assert "saved" not in loop.log


def test_the_loop_is_the_one_with_the_update_too(loop_of):
    source = """
        class Optimizer: pass
        for epoch in range(2):
            for x in data:
                for part in range(2):
                    train(x)
                for optimizer in [Optimizer(), Optimizer()]:
                    update()
    """
    loop = loop_of(source, has_optimizer=True)
    assert (line_of(loop), loop.is_repeated, loop.step_call.rpartition(":")[2]) == (3, True, "5")


def test_counters_go_on_while_the_batch_stays(loop_of):
    source = """
        done = 0
        for number, x in zip(range(0, 32, 8), data):
            done += 1
            rows = 1 + number // 8 % 2
            x = x.repeat(rows) + 0 * done
            train(x)
            log.append((number, done, rows))
    """
    loop = loop_of(source)
    first, *_ = loop.batches()
    loop.run_cached([first], steps(4))
    numbers, done, rows = zip(*loop.log, strict=True)
    assert (sorted(numbers), np.diff(sorted(done)).tolist()) == ([0, 8, 16, 24], [1, 1, 1])
    assert rows == (1, 1, 1, 1)


def test_a_batchs_length_stays_with_it(loop_of):
    loop = loop_of("for x in [np.ones(2)] * 5 + [np.ones(1)]:\n    rows = len(x)\n    x = x[:rows]\n    train(rows)")
    first, *_ = loop.batches()
    loop.run_cached([first], steps(6))
    assert loop.trained == [2] * 6


def test_what_a_step_changes_is_no_input_and_a_cached_batch_stays_whole(loop_of):
    source = """
        state = np.zeros(1)
        for batch in ({"x": x} for x in data):
            previous = state * 1
            train(batch.pop("x"), previous)
            state = previous + 1
    """
    loop = loop_of(source)
    first = next(loop.batches())
    loop.run_cached([first], steps(2))
    assert (first.keys(), loop.trained) == ({"batch"}, [[0], [2.0], [0], [3.0]])


def test_input_that_is_hidden_in_the_step_is_not_taken_for_none(loop_of):
    loop = loop_of("for step, name in enumerate('abc'):\n    train(data[step], next(iter(data)))")
    assert not loop.gives_data(next(loop.batches()))


@pytest.mark.parametrize(
    "source",
    [
        "def main(it):\n    for x in it:\n        train(x)\nmain(iter(data))",
        "it = data\nit = iter(it)\nfor x in it:\n    train(x)",
        "if data:\n    it = iter(data)\nelse:\n    it = iter([9])\nfor x in it:\n    train(x)",
    ],
)
def test_an_iterator_that_cannot_be_made_again_is_used_sparingly(loop_of, source):
    loop = loop_of(source)
    assert (loop.input_kind, next(loop.batches())["x"].tolist()) == ("generator", [2])


def test_an_evaluation_before_the_batch_is_no_input(loop_of):
    source = """
        for step in range(4):
            if step % 2 == 0:
                losses = np.zeros(2)
                log.append("evaluated")
            x = data[step]
            train(x)
    """
    loop = loop_of(source)
    assert ([batch.keys() for batch in loop.batches()], loop.log) == ([{"step", "x"}] * 4, [])
    loop.run_with_input(steps(4))
    assert loop.log == ["evaluated"] * 2


def test_a_while_loop_over_slices_starts_again_at_their_end(loop_of):
    loop = loop_of(
        "rows = np.arange(3)\ni = 0\nwhile i < len(rows):\n    x = rows[i : i + 1]\n    train(x)\n    i += 1"
    )
    loop.run_with_input(steps(4))
    assert loop.trained == [[1], [2], [1], [2]]


def test_calls_keep_their_order(loop_of):
    source = """
        def after():
            log.append(len(loop_trained))
            return 0
        loop_trained = []
        for x in data:
            loop_trained.clear()
            total = sum([bool(loop_trained.append(train(x))), after()])
    """
    loop = loop_of(source)
    loop.run_with_input(steps(2))
    assert loop.log == [1, 1]


def test_a_few_steps_on_each_batch_are_one_step(loop_of):
    source = """
        critic_steps = 3
        for x in np.ones((9, 2, 2)):
            for _ in range(critic_steps):
                train(x)
    """
    assert line_of(loop_of(source)) == 2


@pytest.mark.parametrize("mark", ["4", "5", "train.py:4"])
def test_a_marked_loop_needs_no_gradient(loop_of, mark):
    source = """
        for x in data:
            train(x)
        def main():
            for x in data:
                doubled = 2 * x
                log.append(int(doubled[0]))
        main()
    """
    loop = loop_of(source, mark)
    loop.run_with_input(steps(5))
    assert (line_of(loop), loop.log, next(loop.batches()).keys()) == (4, [0, 2, 4, 6, 0], {"x"})


@pytest.mark.parametrize(
    ("mark", "message"),
    [("1", "is in no loop. Its loops start at lines 2."), ("for", "LINE or FILE:LINE"), ("no.py:2", "does not exist")],
)
def test_a_wrong_mark(tmp_path, mark, message):
    (tmp_path / "train.py").write_text("x = 1\nfor x in []:\n    pass\n")
    with pytest.raises(feedline.ConfigError, match=message):
        marked_loop(tmp_path / "train.py", mark)


@pytest.mark.parametrize(
    "source",
    [
        "list(map(train, range(99)))",
        "for fold in range(9):\n    list(map(train, range(999)))",
        "for _ in range(3):\n    list(map(train, range(99)))\nfor x in data:\n    pass",
    ],
)
def test_a_librarys_own_loop_is_stopped(loop_of, source):
    with pytest.raises(feedline.ConfigError, match=r"loop that the doctor cannot reach.*--loop LINE"):
        loop_of(source)
