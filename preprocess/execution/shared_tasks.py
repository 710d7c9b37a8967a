"""Lets the parts of a job share one listing. The first part to come lists the sources, and saves everyone's tasks.

The job that publishes lists the sources again, and so finds whatever has changed since.
"""

import contextlib
import itertools
import json
import pickle
import shutil
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from feedline.config.schema import Config
from feedline.preprocess.code_digests import CodeDigests
from feedline.preprocess.execution.converter import Converter
from feedline.preprocess.execution.locks import listing_lock, other_parts_are_running
from feedline.preprocess.execution.tasks import Task
from feedline.preprocess.output.folder import DAMAGED, ROUND, Output
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.detection import preprocessor_of, recorded_settings
from feedline.preprocess.sources.mirror import Mirror
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.source_table import SourceTable
from feedline.store.atomic import draft_for
from feedline.utils.url import Url

_SOURCES_A_RECORD = 1000
_PLAIN_DATA = ("PosixPath", "dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar")


class _SavedPlan(BaseModel):
    key: str
    folder: str
    kind: str
    state: dict[str, Any]
    archives: dict[str, str]
    origins: dict[str, int]
    """Each a place in `_urls`, since a URL may hold a secret."""
    task_counts: dict[int, int]
    """By part."""
    known_shards: list[str]


class PartTasks(NamedTuple):
    converter: Converter
    tasks: list[Task]
    known_shards: list[str]
    """Those that the tasks take account of. Any other was written since."""


class SharedTasks:
    """The saved tasks of a job with so many parts. Any job that is no part removes them."""

    def __init__(self, config: Config, output: Output, parts: int) -> None:
        self._config = config
        self._output = output
        self._parts = parts
        self._plan_path = output.shared_scratch / f"{parts}.json"
        self._folder = output.shared_scratch / uuid.uuid4().hex

    def for_part(self, part: int, plan: Callable[[Path], PartTasks]) -> PartTasks:
        """Its saved tasks. If there are none, `plan` lists the sources into a scratch folder, and gives everyone's."""
        while True:
            saved = self._read_plan()
            # Outside the lock, so that all parts read at once.
            if own := self._load(saved, part):
                return own
            with listing_lock(self._output):
                if self._read_plan() == saved:
                    planned = self._plan_and_save(plan)
                    return planned._replace(tasks=[each for each in planned.tasks if each.number % self._parts == part])

    def mark_done(self, part: int) -> None:
        (self._folder / f"{part}.done").touch()

    def _read_plan(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self._plan_path.read_bytes()
        return b""

    def _plan_and_save(self, plan: Callable[[Path], PartTasks]) -> PartTasks:
        if not other_parts_are_running(self._output):
            shutil.rmtree(self._output.shared_scratch, ignore_errors=True)
        self._folder.mkdir(parents=True)
        try:
            self._save(planned := plan(self._folder))
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        return planned

    def _save(self, planned: PartTasks) -> None:
        by_part = defaultdict(list)
        for task in planned.tasks:
            by_part[task.number % self._parts].append(task)
        for part, tasks in by_part.items():
            with draft_for(self._folder / f"{part}.tasks") as draft, draft.open("wb") as file:
                for task in tasks:
                    pickle.dump((task.number, task.name, len(task.sources), task.layout), file)
                    sources = iter(task.sources)
                    while record := list(itertools.islice(sources, _SOURCES_A_RECORD)):
                        pickle.dump(record, file)
        preprocessor, mirror, _ = planned.converter
        urls = [url.text for url in self._urls()]
        saved = _SavedPlan(
            key=self._key(preprocessor),
            folder=self._folder.name,
            kind=preprocessor.kind,
            state=preprocessor.get_state(),
            archives={str(path): name for path, name in mirror.archives.items()},
            origins={str(path): urls.index(url.text) for path, url in mirror.origins.items()},
            task_counts={part: len(tasks) for part, tasks in by_part.items()},
            known_shards=planned.known_shards,
        )
        with draft_for(self._plan_path) as draft:
            draft.write_text(json.dumps(saved.model_dump()))

    def _load(self, content: bytes, part: int) -> PartTasks | None:
        """None if there are none for this config, or they are damaged.

        Also if the part has finished them already: it is then run again because the sources have changed.
        """
        with contextlib.suppress(
            OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, pickle.UnpicklingError
        ):
            saved = _SavedPlan.model_validate(json.loads(content))
            folder = self._output.shared_scratch / Path(saved.folder).name
            preprocessor = CodeDigests(self._config).give_to(preprocessor_of(saved.kind, self._config.preprocess))
            preprocessor.set_state(saved.state)
            if saved.key != self._key(preprocessor) or (folder / f"{part}.done").exists():
                return None
            urls = self._urls()
            origins = {Path(path): urls[place] for path, place in saved.origins.items()}
            mirror = Mirror(folder, origins, {Path(path): name for path, name in saved.archives.items()})
            converter = Converter(preprocessor, mirror, self._config.preprocess.max_seconds_per_file)
            tasks = list(_read_tasks(folder / f"{part}.tasks", saved.task_counts.get(part, 0)))
            self._folder = folder
            return PartTasks(converter, tasks, saved.known_shards)
        return None

    def _key(self, preprocessor: Preprocessor) -> str:
        """Of all that the tasks depend on, but for the sources' files."""
        settings = self._config.preprocess
        places = [
            [str(source), *(str(value) for _, value in source if isinstance(value, Path | Url))]
            for source in settings.source
        ]
        published = self._output.published()
        dataset = [str(self._output.local), published and published.index.sha256, list(self._output.sizes(DAMAGED))]
        dataset.append(self._round())
        code = preprocessor.transforms.digests()
        return digest([recorded_settings(settings, preprocessor.kind), settings.kind, places, dataset, code])

    def _round(self) -> str:
        """It changes with each job that is no part, which cannot empty the scratch folders of other machines."""
        try:
            return (self._output.folder / ROUND).read_bytes().hex()
        except FileNotFoundError:
            self._output.write(ROUND, token := uuid.uuid4().bytes)
            return token.hex()

    def _urls(self) -> list[Url]:
        """Those from which a mirror of the sources may download."""
        given = (value for source in self._config.preprocess.source for _, value in source if isinstance(value, Url))
        patient = (url.with_retry_seconds(self._config.storage.retry_seconds) for url in given)
        return [each for url in patient for each in (url, url.parent)]


def _read_tasks(path: Path, count: int) -> Iterator[Task]:
    if not count:
        return
    sources = SourceTable()
    with path.open("rb") as file:
        for _ in range(count):
            number, name, length, layout = _SourceUnpickler(file).load()
            start = len(sources)
            while len(sources) < start + length:
                sources.extend(_SourceUnpickler(file).load())
            yield Task(number, name, sources.take(np.arange(start, len(sources))), layout)


class _SourceUnpickler(pickle.Unpickler):
    """Others may write to a dataset's folder. So this imports nothing, and makes only the types that examples have."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        found = getattr(sys.modules.get(module), name, None)
        if found and package in ("numpy", "pathlib") and name in _PLAIN_DATA:
            return found
        if isinstance(found, type) and issubclass(found, (Source, tuple, str) if package == "feedline" else Source):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of an example")
