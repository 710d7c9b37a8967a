"""What counts as a change of the user's code."""

import json
import os
import sys

import pytest

from feedline.config.code import UserCode
from feedline.preprocess.code_hash import hash_code
from tests.support import needs, python

CODE = """
import dataclasses, enum, functools, logging, re, threading
from pathlib import Path
from random import random
import numpy as np
import HELPERS as helpers

TABLE = {"a": 1, "b": [2, 3]}
WORDS = {"one", "two", "three", "four"}
LEXICON = {f"word{n}": [n, __file__] for n in range(2000)}
DROPPED = str.maketrans(dict.fromkeys(set("!?.,;:")))
REMAP = {1: 2, 2: 3}
WEIGHTS = np.arange(4.0)
HERE = Path(__file__).parent / "data"
PATTERN = re.compile("x+")
LOCKED = {"lock": threading.Lock(), "limit": 21}
RNG = np.random.default_rng()
LOG = logging.getLogger(__name__)
UNUSED = 10

class Mode(enum.Enum):
    FAST = 11

@dataclasses.dataclass
class Gain:
    factor: float
    def __call__(self, x):
        return x * self.factor * self.boost + self.bias()
    @property
    def boost(self):
        return 22
    @classmethod
    def bias(cls):
        return 12

GAIN = Gain(13)
STEPS = {"first": lambda x: x + 14}

@functools.cache
def cached(n):
    return cached(n - 1) if n else 15

def make(offset):
    def transform(example, power=16):
        known = [word in WORDS or word in {"five", "six", "seven"} for word in example]
        LOG.info("%s", (TABLE, DROPPED, REMAP, LEXICON, WEIGHTS, HERE, PATTERN, LOCKED, RNG, Mode.FAST, random))
        return helpers.scale(GAIN(STEPS["first"](cached(2) + offset + 17))), known, np.abs(power)
    return transform

transform = make(18)
"""
HELPERS = """
FACTOR = 19
def scale(x):
    return x * FACTOR
def unused():
    return 20
"""


@pytest.fixture
def project(tmp_path_factory, monkeypatch):
    """Writes the code into a new folder, after one edit, and returns the transform's import path."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(old="", new=""):
        assert old in CODE + HELPERS
        folder = tmp_path_factory.mktemp("project")
        name = f"helpers_of_{folder.name}"
        (folder / "mine.py").write_text(CODE.replace(old, new).replace("HELPERS", name))
        (folder / f"{name}.py").write_text(HELPERS.replace(old, new))
        return f"{folder}/mine.py:transform"

    return write


def hash_of(import_path):
    return hash_code(UserCode(import_path).resolve(), {})


CHANGES = {
    "a dict": ("[2, 3]", "[2, 4]"),
    "the order of a dict": ('"a": 1, "b": [2, 3]', '"b": [2, 3], "a": 1'),
    "the order of a table of numbers": ("1: 2, 2: 3", "2: 3, 1: 2"),
    "the order of a long table": ("range(2000)", "reversed(range(2000))"),
    "a set that only a comprehension reads": ('"four"', '"for"'),
    "a long table": ("[n, ", "[-n, "),
    "an array": ("arange(4.0)", "arange(1.0, 5)"),
    "a path": ('"data"', '"other"'),
    "a regular expression": ("x+", "y+"),
    "a value beside a lock": ("21", "0"),
    "an enum": ("11", "0"),
    "a method": ("x * self", "x / self"),
    "a property": ("22", "0"),
    "a class method": ("12", "0"),
    "an attribute": ("13", "0"),
    "a function in a dict": ("14", "0"),
    "a decorated helper": ("15", "0"),
    "a default": ("16", "0"),
    "a constant": ("17", "0"),
    "the closure": ("18", "0"),
    "another module's data": ("19", "0"),
    "another module's helper": ("x * FACTOR", "x + FACTOR"),
    "a library's function": ("np.abs", "np.sign"),
}
NO_CHANGES = {
    "the folder": ("", ""),
    "comments and lines": ("        known", "        # A comment.\n\n        known"),
    "a docstring": ("        known", '        """What it does."""\n        known'),
    "a class's docstring": ("    factor: float", '    """A gain."""\n    factor: float'),
    "wrapped lines": ("HERE, PATTERN", "HERE,\n PATTERN"),
    "unused data": ("UNUSED = 10", "UNUSED = 0"),
    "an unused helper": ("return 20", "return 0"),
}


@pytest.mark.parametrize("edit", CHANGES)
def test_whatever_a_function_uses_counts(project, edit):
    assert hash_of(project(*CHANGES[edit])) != hash_of(project())


@pytest.mark.parametrize("edit", NO_CHANGES)
def test_what_cannot_change_its_result_does_not_count(project, edit):
    assert hash_of(project(*NO_CHANGES[edit])) == hash_of(project())


@pytest.mark.parametrize("first_import", ["os", "dill"])
def test_another_process_with_another_hash_seed_finds_the_same(project, first_import):
    needs(first_import)
    path = project()
    script = (
        f"import {first_import}; "
        "from feedline.config.code import UserCode; from feedline.preprocess.code_hash import hash_code; "
        f"print(hash_code(UserCode({json.dumps(path)}).resolve(), {{}}))"
    )
    assert python("-c", script, env=os.environ | {"PYTHONHASHSEED": "7"}).stdout.strip() == hash_of(path)
