"""Gathers the examples of all sources: folders and files, archives, and the user's own code."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from feedline.config.schema import Config
from feedline.config.source import SourceSettings
from feedline.feed import EnterStage
from feedline.preprocess import archive
from feedline.preprocess.kinds import recipe_for
from feedline.preprocess.recipe import Discovery, Recipe, Source, digest
from feedline.preprocess.spool import spool_examples

_GROUP_LABELS = ("speaker", "subject")


class Gathered(NamedTuple):
    recipe: Recipe
    found: Discovery
    digest: str


def needs_scratch(config: Config) -> bool:
    return any(source.examples or archive.is_archive(source.path) for source in config.preprocess.source)


def as_given(text: str, config: Config, scratch: Path) -> str:
    """A message, with unpacked files named after their archives."""
    for number, source in enumerate(config.preprocess.source):
        text = text.replace(str(scratch / f"{number}.unpacked"), str(source))
    return text


def gather(config: Config, scratch: Path, enter: EnterStage) -> Gathered:
    given, found = config.preprocess.source, Discovery()
    opened = []
    for number, source in enumerate(given):
        if archive.is_archive(source.path):
            enter("unpack")
            root = archive.unpack(source.root, scratch / f"{number}.unpacked", found)
            source = source.model_copy(update={"path": root})
        opened.append(source)

    enter("discover")
    recipe, digests = recipe_for(config, opened), []
    for number, (source, readable) in enumerate(zip(given, opened, strict=True)):
        if source.examples:
            part = recipe.adopt(source, partial(spool_examples, source, scratch / f"{number}.spool", enter))
        else:
            part = recipe.discover(readable, enter)
        if readable is not source:
            _keep_inside(part, scratch / f"{number}.unpacked")
        digests.append(_glance(recipe, source) or part.digest())
        found.sources += [_placed(each, source) for each in part.sources]
        found.rejected += part.rejected
        found.notes.update(part.notes)
    recipe.reconcile(found)
    found.settle("keep one" if len(given) == 1 else "keep one, or give each source a `name`")
    return Gathered(recipe, found, digest([digests, recipe.transforms.digests()]))


def current_digest(config: Config, recipe: Recipe) -> str:
    """What `gather` would give, without unpacking an archive or running the user's source."""
    digests = [
        _glance(recipe, source) or recipe.discover(source, lambda stage: None).digest()
        for source in config.preprocess.source
    ]
    return digest([digests, recipe.transforms.digests()])


def _glance(recipe: Recipe, source: SourceSettings) -> str | None:
    if source.examples:
        return source.examples.name
    return archive.stamp_of(source.root) if archive.is_archive(source.path) else recipe.glance(source)


def _keep_inside(part: Discovery, folder: Path) -> None:
    sources, part.sources = part.sources, []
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
