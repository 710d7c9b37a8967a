"""Reads the settings and expected values that lie beside the kept files."""

import contextlib
import json

import numpy as np
from typer.testing import CliRunner

import feedline
from feedline.cli import app
from tests.released.versions import KEPT


def read_json(path):
    return json.loads(path.read_bytes())


def builder_in(folder, shard_format="arrow"):
    config = read_json(folder / "config.json")
    if "mix" not in config.get("pipeline", {}):  # A mixture has both already.
        config["dataset"] = config["dataset"].replace("-arrow", f"-{shard_format}")
    with contextlib.chdir(KEPT):
        return feedline.DatasetBuilder(config)


def next_batches(folder):
    batches = {}
    with np.load(folder / "next.npz") as arrays:
        for name, values in arrays.items():
            number, key = name.split("/")
            batches.setdefault(int(number), {})[key] = values
    return [batches[number] for number in sorted(batches)]


def assert_same_batch(batch, kept):
    """A later release may add keys, and may round computed values differently."""
    for key, values in kept.items():
        assert (batch[key].dtype, batch[key].shape) == (values.dtype, values.shape), key
        if values.dtype.kind == "f":
            np.testing.assert_allclose(batch[key], values, rtol=1e-4, atol=1e-3 * (key == "features"), err_msg=key)
        else:
            np.testing.assert_array_equal(batch[key], values, err_msg=key)


def command(*arguments):
    """Its JSON. In this process, which is far quicker than a new one."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
