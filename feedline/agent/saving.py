"""A replay as one `.npz` file. docs/format.md describes it."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from feedline.agent.loader import ReplayLoader
from feedline.agent.ring import TRANSITION
from feedline.errors import ConfigError, DataError, check_format_version, os_errors_explained
from feedline.plan.state import check_identity
from feedline.store.atomic import draft_for

REPLAY_VERSION = 1


def save_replay(loader: ReplayLoader, identity: dict[str, Any], sampling: dict[str, Any], path: Path) -> None:
    """`identity` must be equal for the transitions to be loaded, and `sampling` for the batches drawn ahead."""
    memory = loader.memory
    drawn = loader.drawn
    header = {
        "format_version": REPLAY_VERSION,
        "identity": identity,
        "sampling": sampling,
        "steps": memory.ring.steps,
        "updates": loader.updates,
        "top_weight": memory.top_weight,
    }
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header)), "transitions": memory.ring.records}
    if memory.tree:
        arrays["sum_tree"] = memory.tree.nodes
    for key in drawn[0] if drawn else ():
        arrays[f"drawn_{key}"] = np.stack([batch[key] for batch in drawn])
    explained = os_errors_explained(f"write {path}", "Check the folder, its space and permissions.")
    with explained, draft_for(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def load_replay(loader: ReplayLoader, identity: dict[str, Any], sampling: dict[str, Any], path: Path) -> None:
    memory = loader.memory
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header = json.loads(archive["header"].item())
            check_format_version(path, header["format_version"], REPLAY_VERSION, ConfigError)
            check_identity(header["identity"], identity, f"{path} belongs to another replay", "with an empty replay")
            arrays = dict(archive)
        records = arrays["transitions"].astype(TRANSITION, casting="no").reshape(memory.ring.records.shape)
        nodes = arrays["sum_tree"].reshape(memory.tree.nodes.shape) if memory.tree else None
        steps = int(header["steps"])
        updates = int(header["updates"])
        top_weight = float(header["top_weight"])
        same_sampling = header["sampling"] == sampling
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}). Give a file that replay.save() wrote.") from None
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        raise DataError(f"{path} is damaged, or is not a saved replay. Give a file that replay.save() wrote.") from None

    memory.ring.records = records
    memory.ring.steps = steps
    memory.top_weight = top_weight
    if memory.tree and nodes is not None:
        memory.tree.nodes = nodes
    columns = {key.removeprefix("drawn_"): values for key, values in arrays.items() if key.startswith("drawn_")}
    count = len(columns.get("views", ())) if same_sampling else 0
    loader.restart(updates, [{key: np.array(values[at]) for key, values in columns.items()} for at in range(count)])
