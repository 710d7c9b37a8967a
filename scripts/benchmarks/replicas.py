"""Makes a dataset of any number of examples or shards from a small real one, without the disk space."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.store.atomic import sha256_of
from feedline.store.index import read_table, write_table


def replicate(dataset: Path, out: Path, copies: int, *, link: bool = True) -> Path:
    """Every copy has index rows and shard names of its own. With `link`, the shards are hard links."""
    manifest = json.loads((dataset / "manifest.json").read_text())
    table = read_table(dataset / manifest["index"]["name"])
    shards = manifest["shards"]
    out.mkdir()
    manifest["shards"] = [
        shard | {"name": f"{copy}-{shard['name']}", "sidecars": []} for copy in range(copies) for shard in shards
    ]
    for shard in manifest["shards"]:
        (os.link if link else shutil.copyfile)(dataset / shard["name"].partition("-")[2], out / shard["name"])

    numbers = np.repeat(np.arange(copies), len(table))
    table = pa.concat_tables([table] * copies)
    prefixes = pc.utf8_lpad(pa.array(numbers).cast(pa.large_string()), 7, "0")
    ids = pc.binary_join_element_wise(prefixes, table["id"], pa.scalar("-", pa.large_string()))
    for name, column in (("id", ids), ("shard", pc.add(table["shard"], numbers * len(shards)))):
        table = table.set_column(table.column_names.index(name), name, column)
    write_table(table, index := out / "index.feather")
    manifest["index"] = {"name": index.name, "bytes": index.stat().st_size, "sha256": sha256_of(index)}
    manifest["splits"] = {split: count * copies for split, count in manifest["splits"].items()}
    (out / "manifest.json").write_text(json.dumps(manifest))
    return out
