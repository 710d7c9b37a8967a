import os

import pytest

from tests.support import python

SCRIPT = """
import multiprocessing, os, sys, time
from feedline.doctor import profiler
def work(parent, ready):
    profiler.allow_profiling(parent)
    ready.set()
    time.sleep(200)
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    context.Process(target=work, args=(os.getpid(), ready := context.Event()), daemon=True).start()
    ready.wait()
    samples = [sample for sample in profiler.profile(lambda: time.sleep(2)) if sample.in_worker]
    print(profiler.hot_lines(samples, len(samples))[0].where)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_workers_line_is_found_however_it_was_started(tmp_path, method):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = python(tmp_path / "train.py", method)
    if "py-spy could not" in result.stderr and not os.environ.get("CI"):
        pytest.skip("py-spy may not read other processes here")
    assert result.stdout == f"{tmp_path / 'train.py'}:7\n", result.stderr
