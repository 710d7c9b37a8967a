import numpy as np
import pytest

from tests.support import build, noise

WORDS = ["yes"] * 7 + ["no"] * 2 + ["stop"]


@pytest.fixture(scope="session")
def table():
    """{id: fields} of 120 clips by 10 speakers. Every seventh has no accent."""
    random = np.random.default_rng(0)
    return {
        f"c{n:03}": {
            "speaker": f"s{n // 12}",
            "word": WORDS[n % 10],
            "age": int(random.integers(10, 70)),
            "score": n / 8,
            "verified": n % 3 == 0,
            "position": np.array([n, -n], np.int16),
            **({"accent": ["us", "england", "india"][n % 3]} if n % 7 else {}),
        }
        for n in range(120)
    }


@pytest.fixture(scope="session")
def clips(table, tmp_path_factory):
    """Those clips as a dataset of several shards. Speaker s8 is for validation, and s9 for the test."""
    root = tmp_path_factory.mktemp("clips")

    def get(shard_format="arrow"):
        if not (root / shard_format).exists():
            examples = [
                {"id": name, "audio": noise(800 + 37 * (n % 41), n), "sample_rate": 16000, **fields}
                for n, (name, fields) in enumerate(table.items())
            ]
            options = {"splits": {"by": "speaker", "validation": ["s8"], "test": ["s9"]}, "shard_size": "60kB"}
            build({"examples": examples}, root / shard_format, 0, kind="speech", format=shard_format, **options)
        return root / shard_format

    return get
