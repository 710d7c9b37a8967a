"""Gathers the examples of all sources: folders and files, URLs, archives, and the user's own code."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from feedline.batch import EnterStage
from feedline.config.schema import Config
from feedline.config.source import SourceSettings
from feedline.errors import ConfigError, DataError, FeedlineError
from feedline.preprocess.code_digests import CodeDigests
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources import archive
from feedline.preprocess.sources.detection import preprocessor_for
from feedline.preprocess.sources.discovery import CHECK, Discovery, size_and_time
from feedline.preprocess.sources.field_columns import Cell, FieldColumns, column_types
from feedline.preprocess.sources.globs import glob_folder
from feedline.preprocess.sources.labels import add_labels, compile_id_pattern, with_name_and_split
from feedline.preprocess.sources.mirror import Mirror, listing_digest
from feedline.preprocess.sources.python_source import python_examples
from feedline.preprocess.sources.source import digest
from feedline.preprocess.sources.unread import group_unread, unused_files
from feedline.preprocess.sources.walk import Listing
from feedline.store.manifest import UnreadGroup
from feedline.utils.formatting import join_lines
from feedline.utils.url import Url

OnWalked = Callable[[int], None]
"""Takes the number of files that workers may have to convert, well before all examples are listed."""

_UNKNOWN_CHANGES = (
    f"{CHECK}transforms of whose data and helpers the dataset had no record; if you have changed those since it was "
    "built, build it again in a new folder"
)


class Gathered(NamedTuple):
    preprocessor: Preprocessor
    found: Discovery
    """Its examples are sorted by id."""
    digest: str
    mirror: Mirror
    layouts: list[str]
    """What each source was read as."""
    unread: list[UnreadGroup]
    code: CodeDigests


def needs_scratch(config: Config) -> bool:
    """Whether gathering writes files: for a download, an archive or a Python source."""
    return any(each.examples or archive.is_archive(each.path) or _urls(each) for each in config.preprocess.source)


def gather(config: Config, scratch: Path, enter: EnterStage, on_walked: OnWalked = lambda files: None) -> Gathered:
    """Choose the preprocessor and list every example. Messages name files as the user gave them."""
    mirror = Mirror(scratch)
    try:
        return _gather(config, mirror, enter, on_walked)
    except FeedlineError as error:
        if (message := join_lines(map(mirror.as_given, str(error).split("\n")))) == str(error):
            raise
        raise (DataError if isinstance(error, DataError) else type(error))(message) from None


def current_digest(config: Config, preprocessor: Preprocessor) -> str:
    """The digest that `gather` would give, without downloading, unpacking or running the user's source."""
    CodeDigests(config).give_to(preprocessor)
    digests = []
    for source in config.preprocess.source:
        if not (own := _quick_digest(preprocessor, source)):
            found = _discover(preprocessor, Listing(source), Path(), lambda stage: None)
            of_fields = found.fields_digest()
            _finish(preprocessor, source, found, lambda stage: None)
            own = found.digest() + of_fields
        digests.append(own)
    return digest([digests, preprocessor.transforms.digests()])


def _gather(config: Config, mirror: Mirror, enter: EnterStage, on_walked: OnWalked) -> Gathered:
    given = config.preprocess.source
    found = Discovery()
    local = []
    for number, source in enumerate(given):
        for key, url in _urls(source).items():
            enter("download")
            url.entry()  # A wrong address is reported at once. Only later faults are retried for long.
            source = source.model_copy(update={key: mirror.add(url.with_retry_seconds(config.storage.retry_seconds))})
        if archive.is_archive(source.path):
            enter("unpack")
            folder = mirror.folder_for_archive(number, str(given[number]))
            source = source.model_copy(update={"path": archive.unpack(source.root, folder, found)})
        local.append(source)

    enter("discover")
    listings = list(map(Listing, local))
    code = CodeDigests(config)
    preprocessor = code.give_to(preprocessor_for(config, local, listings))
    if preprocessor.needs_workers:
        on_walked(sum(len(files) for listing in listings for files in listing.found.listed.values()))
    parts = [_discover(preprocessor, each, mirror.scratch / f"{n}.spool", enter) for n, each in enumerate(listings)]
    unread = _unread(config, preprocessor, local, parts)
    # Taken while cells are still text, since their types depend on the other sources.
    field_digests = [part.fields_digest() for part in parts]
    _parse_cells(parts, found.notes)
    digests = []
    for number, (source, part, of_fields) in enumerate(zip(given, parts, field_digests, strict=True)):
        _finish(preprocessor, local[number], part, enter)
        if len(given) > 1 and not part.sources:
            causes = "".join(f" {path}: {reason}." for path, reason in part.rejected[:1])
            raise DataError(f"{source} gives no example.{causes} Fix it, or remove it from the sources.")
        digests.append(_quick_digest(preprocessor, source) or part.digest() + of_fields)
        examples = with_name_and_split(part.take_sources(), source)
        if number:
            found.sources.extend(replace(example, source_number=number) for example in examples)
        else:
            found.sources = examples
        found.other_ids.extend(f"{source.name}/{each}" if source.name else each for each in part.other_ids)
        found.rejected += part.rejected
        found.notes.update(part.notes)

    if code.has_no_record:
        found.notes[_UNKNOWN_CHANGES] = len(config.preprocess.transforms)
    preprocessor.unify_sources(found)
    found.reject_duplicates("keep one" if len(given) == 1 else "keep one, or give each source a `name`")
    found.sources = found.sources.sorted_by_id()
    found.rejected = mirror.rejections_as_given(found.rejected)
    source_digest = digest([digests, preprocessor.transforms.digests()])
    return Gathered(preprocessor, found, source_digest, mirror, [part.layout for part in parts], unread, code)


def _discover(preprocessor: Preprocessor, listing: Listing, spool: Path, enter: EnterStage) -> Discovery:
    """The examples of one source, with their labels. What a Python source yields is kept in the file `spool`."""
    source = listing.source
    reserved = preprocessor.reserved_names
    if source.path and not preprocessor.reads_globs and glob_folder(source.root):
        raise ConfigError(f"the source {source} is a glob, which {preprocessor.kind} data cannot be. Give its folder.")
    pattern = None
    if source.id_pattern is not None:
        pattern = compile_id_pattern(source.id_pattern, set(reserved) - set(preprocessor.id_labels))
    if clashes := [name for name in source.fields or () if name in reserved]:
        raise ConfigError(
            f"`preprocess.source.fields`: {clashes[0]!r} cannot name a field, since feedline uses that name itself. "
            "Remove it, or rename the column."
        )
    found = Discovery() if source.examples else listing.found
    found.columns = FieldColumns("all" if source.fields == ["all"] else source.fields, reserved)
    if source.examples:
        preprocessor.discover_python(source, partial(python_examples, source, spool, enter, found), found)
    else:
        preprocessor.discover(source, listing.files(), found)
    found.columns.check(source, bool(found.sources))
    found.notes.update(CHECK + warning for warning in found.columns.warnings)
    add_labels(found, source, pattern, preprocessor.id_labels)
    return found


def _unread(
    config: Config, preprocessor: Preprocessor, local: list[SourceSettings], parts: list[Discovery]
) -> list[UnreadGroup]:
    """What no source uses. `local` are the config's sources, with archives unpacked."""
    given = config.preprocess.source
    # One source may be a file that lies in the folder of another.
    named = [value for source in given for _, value in source if isinstance(value, Path) and value.is_file()]
    parts[0].mark_read(*named)
    groups = []
    for number, files in enumerate(unused_files(parts, config.dataset)):
        source = given[number]
        name = "" if len(given) == 1 or source.examples else source.name or source.root.name
        groups += group_unread(preprocessor, local[number], parts[number], files, name)
    return groups


def _finish(preprocessor: Preprocessor, source: SourceSettings, found: Discovery, enter: EnterStage) -> None:
    preprocessor.finish_source(source, found, replace(preprocessor.transforms, enter=enter, stage="discover"))
    if not source.examples and (sandbox := archive.sandbox_of(source.root / "_")):
        reason = "points to a file outside its archive, which is not read; pack that file too"
        found.keep(lambda example: all(archive.is_inside(path, sandbox) for path in example.files()), reason)


def _parse_cells(parts: list[Discovery], notes: Counter[str]) -> None:
    """Give the fields that come from tables their types."""
    warnings: Counter[str] = Counter()
    parts = [part for part in parts if part.sources.has_fields().any()]
    parsers = column_types((example.fields for part in parts for example in part.sources), warnings)
    notes.update({CHECK + warning: count for warning, count in warnings.items()})
    for part in parts if parsers else ():
        for example in part.take_sources():
            cells = {name: parsers[name](cell) for name, cell in example.fields.items() if isinstance(cell, Cell)}
            part.sources.append(example.with_fields(cells))


def _urls(source: SourceSettings) -> dict[str, Url]:
    return {key: value for key, value in source if isinstance(value, Url)}


def _quick_digest(preprocessor: Preprocessor, source: SourceSettings) -> str | None:
    if source.examples:
        return source.examples.name
    if urls := _urls(source):
        return digest(list(map(listing_digest, urls.values())))
    if archive.is_archive(source.path):
        return digest([source.root.name, size_and_time(source.root)])
    return preprocessor.quick_digest(source)
