"""What a further example adds to the peak memory of listing. It runs in a process of its own, with no other thread."""

import gc
import json
import sys
import tracemalloc

from feedline.config.load import load_config
from feedline.preprocess.sources.gather import gather
from feedline.preprocess.spill import containers, file
from feedline.utils import textfile
from tests.support import ROOT, python


def bytes_an_example(sources):
    """`sources` are by their numbers of examples: one for the imports, a small one and a large one."""
    result = python("-m", __name__, json.dumps(list(sources.items()), default=str), cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return float(result.stdout)


def peak_bytes(source, count):
    config = load_config({"dataset": f"{source['path']}-unused", "preprocess": {"source": source}})
    # Python keeps up to 2,000 freed tuples of each size until a collection, and filling that store is no growth.
    tuples = [tuple(range(size)) for size in range(1, 21) for _ in range(2000)]
    del tuples
    tracemalloc.start()
    # What `on_walked` leaves out, such as making the mel filters, could hide the peak of a small corpus.
    gathered = gather(config, config.dataset, lambda stage: None, on_walked=lambda files: tracemalloc.reset_peak())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(gathered.found.sources) == count
    return peak


if __name__ == "__main__":
    gc.disable()
    # Buffers of a fixed size would still be filling in so small a corpus, and so pass for growth.
    containers.ITEMS_IN_MEMORY = 3
    file._BUFFER_BYTES = textfile._HEAD_BYTES = textfile._CHUNK_BYTES = 1024
    # pathlib interns names, and Python's table of those takes megabytes whenever it happens to be rebuilt.
    sys.intern = str
    _, few, many = ((count, peak_bytes(source, count)) for count, source in json.loads(sys.argv[1]))
    print((many[1] - few[1]) / (many[0] - few[0]))
