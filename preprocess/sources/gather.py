"""Gathers the examples of all sources: folders and files, URLs, archives, and the user's own code."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from feedline.batch import EnterStage
from feedline.config.schema import Config
from feedline.config.source import SourceSettings
from feedline.errors import DataError, FeedlineError
from feedline.preprocess.preprocessor import Discovery, Preprocessor, Source, digest
from feedline.preprocess.sources import archive
from feedline.preprocess.sources.detection import preprocessor_for
from feedline.preprocess.sources.mirror import Mirror, listing_digest
from feedline.preprocess.sources.python_source import spool_examples
from feedline.preprocess.sources.walk import Listing
from feedline.utils.url import Url

_GROUP_LABELS = ("speaker", "subject")


class Gathered(NamedTuple):
    preprocessor: Preprocessor
    found: Discovery
    digest: str


def needs_scratch(config: Config) -> bool:
    return any(
        source.examples or archive.is_archive(source.path) or _urls(source) for source in config.preprocess.source
    )


class Gatherer:
    def __init__(self, config: Config, scratch: Path) -> None:
        self._config = config
        self._scratch = scratch
        self.mirror = Mirror(scratch / "remote")

    def as_given(self, text: str) -> str:
        """A message, with local copies named after their archives and URLs."""
        for number, source in enumerate(self._config.preprocess.source):
            text = text.replace(str(self._unpacked(number)), str(source))
        return self.mirror.as_given(text)

    def gather(self, enter: EnterStage) -> Gathered:
        try:
            return self._gather(enter)
        except FeedlineError as error:
            if (message := self.as_given(str(error))) == str(error):
                raise
            raise (DataError if isinstance(error, DataError) else type(error))(message) from None

    def _gather(self, enter: EnterStage) -> Gathered:
        given = self._config.preprocess.source
        found = Discovery()
        opened = [self._open(number, source, found, enter) for number, source in enumerate(given)]
        enter("discover")
        listings = list(map(Listing, opened))
        preprocessor = preprocessor_for(self._config, opened, listings)
        digests = []
        for number, (source, readable) in enumerate(zip(given, opened, strict=True)):
            if source.examples:
                part = preprocessor.adopt(
                    source, partial(spool_examples, source, self._scratch / f"{number}.spool", enter)
                )
            else:
                part = preprocessor.discover(readable, listings[number], enter)
            if not source.examples and (fence := archive.fence_around(readable.root / "_")):
                _keep_inside(part, fence)
            if len(given) > 1 and not part.sources:
                causes = "".join(f" {path}: {reason}." for path, reason in part.rejected[:1])
                raise DataError(f"{source} gives no example.{causes} Fix it, or remove it from the sources.")
            digests.append(_quick_digest(preprocessor, source) or part.digest())
            found.sources += [_placed(each, source) for each in part.sources]
            found.rejected += part.rejected
            found.notes.update(part.notes)
        preprocessor.reconcile(found)
        # A kind may have settled each source for the sake of its digest, but ids can also clash between sources.
        found.settle("keep one" if len(given) == 1 else "keep one, or give each source a `name`")
        return Gathered(preprocessor, found, digest([digests, preprocessor.transforms.digests()]))

    def _open(self, number: int, source: SourceSettings, found: Discovery, enter: EnterStage) -> SourceSettings:
        """The source as plain local files."""
        for key, url in _urls(source).items():
            enter("download")
            url.entry()  # A wrong address is reported at once, and only later faults are waited out.
            patient = url.with_retry_seconds(self._config.storage.retry_seconds)
            source = source.model_copy(update={key: self.mirror.add(patient)})
        if not archive.is_archive(source.path):
            return source
        enter("unpack")
        return source.model_copy(update={"path": archive.unpack(source.root, self._unpacked(number), found)})

    def _unpacked(self, number: int) -> Path:
        return self._scratch / f"{number}{archive.FENCE_SUFFIX}"


def current_digest(config: Config, preprocessor: Preprocessor) -> str:
    """What gathering would give, without downloading, unpacking or running the user's source."""
    digests = [
        _quick_digest(preprocessor, source)
        or preprocessor.discover(source, Listing(source), lambda stage: None).digest()
        for source in config.preprocess.source
    ]
    return digest([digests, preprocessor.transforms.digests()])


def _urls(source: SourceSettings) -> dict[str, Url]:
    return {key: value for key, value in source if isinstance(value, Url)}


def _quick_digest(preprocessor: Preprocessor, source: SourceSettings) -> str | None:
    if source.examples:
        return source.examples.name
    if urls := _urls(source):
        return digest(list(map(listing_digest, urls.values())))
    return archive.stamp_of(source.root) if archive.is_archive(source.path) else preprocessor.quick_digest(source)


def _keep_inside(part: Discovery, folder: Path) -> None:
    sources = part.sources
    part.sources = []
    for source in sources:
        if all(archive.is_inside(path, folder) for path in source.files()):
            part.sources.append(source)
        else:
            part.reject(source.path, "points to a file outside its archive, which is not read; pack that file too")


def _placed(example: Source, source: SourceSettings) -> Source:
    if source.name:
        groups = {key: f"{source.name}/{value}" for key, value in example.labels.items() if key in _GROUP_LABELS}
        example = replace(example, id=f"{source.name}/{example.id}", labels=example.labels | groups)
    return replace(example, split=source.split) if source.split else example
