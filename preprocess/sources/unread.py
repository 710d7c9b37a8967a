"""Accounts for every file and column of the sources: what nothing uses is named, in a short list of groups."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.preprocessor import Preprocessor
from feedline.preprocess.sources.discovery import Discovery, Unread
from feedline.preprocess.sources.leftovers import extension_of, is_clutter
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.spill.texts import hashes_of, is_among
from feedline.store.manifest import UnreadGroup
from feedline.utils.url import Location

MAX_GROUPS = 12
"""Of files, for each source."""
# Files in more top folders than this share one pattern, since the folders are then most likely examples or classes.
_MAX_FOLDERS_APART = 3
_DIGIT = re.compile(r"\d")
_COMMON_ENDING = re.compile(r"[_.-][^\W\d_].*", re.DOTALL)


class _Place(NamedTuple):
    """What the files of one group have in common."""

    root: str
    """The folder that was walked, with a separator at its end."""
    top: str
    """The first folder below it. Empty for one with a number in its name, as each patient or speaker has."""
    depth: int
    extension: str


def unused_files(parts: Sequence[Discovery], dataset: Location) -> list[dict[str, Path]]:
    """For each source, the files that no source uses. A dataset that lies inside its own source is left out.

    The cheapest test comes first, so that a clean corpus of millions of files costs one look-up for each.
    """
    rejected = {entry.path for part in parts for entry in part.rejected}
    used = np.concatenate(
        [hashes_of(chain(rejected, *(part.accounted_for for part in parts)))]
        + [part.sources.path_hashes() for part in parts]
    )
    left = []
    for part in parts:
        unused = (files.take(~is_among(files.hashes(), used)) for files in part.listed.values())
        names = chain(
            *(files.names() for files in unused), compress(part.unread, ~is_among(hashes_of(part.unread), used))
        )
        left.append({name: Path(name) for name in names if name in part.unread or not _is_clutter(name)})
    if not any(left):
        return left

    real_path = _real_path_finder()
    in_dataset = os.path.join(os.path.realpath(dataset), "") if isinstance(dataset, Path) else ()
    targets = {name: real_path(name) for files in left for name in files}
    extensions = {os.path.splitext(name)[1] for name in targets}
    # A list may reach a file by another path, through a link or `..`.
    unused_targets = set(targets.values())
    for name in chain(rejected, *map(_used_paths, parts)):
        if name in targets:
            unused_targets.discard(targets[name])
        elif os.path.splitext(name)[1] in extensions and "\0" not in name:
            unused_targets.discard(real_path(name))
    named = set[str]()
    for files in left:
        for name in list(files):
            # The slices of a series are rejected as a folder.
            is_used = targets[name] not in unused_targets or os.path.dirname(name) in rejected
            if is_used or name in named or targets[name].startswith(in_dataset):
                del files[name]
            named.add(name)  # So that two sources in one folder do not both name it.
    return left


def _used_paths(found: Discovery) -> Iterator[str]:
    yield from found.accounted_for
    for example in found.sources:
        yield example.path
        with contextlib.suppress(BadFile):
            yield from map(str, example.files())


def group_unread(
    preprocessor: Preprocessor, source: SourceSettings, found: Discovery, files: dict[str, Path], name: str
) -> list[UnreadGroup]:
    """What one source leaves unread, with the groups that could change the result first.

    Args:
        preprocessor: Advises on the files that no layout has advised on.
        source: The source, on this machine.
        found: What was found in it.
        files: Its unused files.
        name: What to call it, if there are several.
    """
    groups = []
    if files:
        roots = [os.path.join(root, "") for root in (folder_of(source), *found.listed)]
        for (place, advice), paths in _merged(_advised(preprocessor, source, found, files, roots)).items():
            # A folder of labels may lie anywhere. Its own name is enough, and lets the corpus move.
            prefix = "" if place.root == roots[0] else os.path.basename(place.root[:-1]) + "/"
            pattern = prefix + _pattern([str(path)[len(place.root) :] for path in paths], place.extension)
            groups.append(_group(name, advice, len(paths), pattern, prefix + str(paths[0])[len(place.root) :]))
    groups.sort(key=lambda group: (not group.warn, -group.count, group.pattern))
    if len(groups) > MAX_GROUPS:
        rest = groups[MAX_GROUPS - 1 :]
        advice = Unread(f"they fit {len(rest):,} further patterns; for that example: {rest[0].advice}", rest[0].warn)
        groups[MAX_GROUPS - 1 :] = [_group(name, advice, sum(group.count for group in rest), "**/*", rest[0].example)]
    for (text, warn), columns in found.columns.unread().items():
        names = list(map(_storable, columns))
        groups.append(UnreadGroup(source=_storable(name), columns=names, count=len(names), advice=text, warn=warn))
    return sorted(groups, key=lambda group: not group.warn)


def _advised(
    preprocessor: Preprocessor, source: SourceSettings, found: Discovery, files: dict[str, Path], roots: list[str]
) -> Iterator[tuple[_Place, Unread, list[Path]]]:
    groups: defaultdict[tuple[_Place, Unread | None], list[Path]] = defaultdict(list)
    for name, path in files.items():
        root = next(filter(name.startswith, roots), None) or os.path.join(path.parent, "")
        *folders, last = name[len(root) :].split(os.sep)
        top = folders[0] if folders and not _DIGIT.search(folders[0]) else ""
        groups[_Place(root, top, len(folders), extension_of(last)), found.unread.get(name)].append(path)
    for (place, given), paths in groups.items():
        if advice := given or preprocessor.advise_on_unread(paths, source, found):
            yield place, advice, paths


def _merged(groups: Iterable[tuple[_Place, Unread, list[Path]]]) -> dict[tuple[_Place, Unread], list[Path]]:
    """Join the groups that differ only in their top folder, and then in their depth, where there are many."""
    merged = {(place, advice): paths for place, advice, paths in groups}
    for keeps_depth in (True, False):
        alike = defaultdict(list)
        for place, advice in merged:
            alike[place._replace(top="", depth=place.depth if keeps_depth else 0), advice].append((place, advice))
        for wider, members in alike.items():
            if len(members) > _MAX_FOLDERS_APART:
                merged[wider] = [path for member in members for path in merged.pop(member)]
    return merged


def _pattern(paths: list[str], extension: str) -> str:
    """A path pattern that fits them all, such as `txt/*/*.txt` or `*/*_seg.nii.gz`."""
    folders = [folder.split(os.sep) for folder in {path.rpartition(os.sep)[0] for path in paths}]
    names = {path.rpartition(os.sep)[2] for path in paths}
    reversed_ending = os.path.commonprefix([name[::-1] for name in names])  # noqa: RUF071
    ending = _COMMON_ENDING.search(reversed_ending[::-1])
    last = names.pop() if len(names) == 1 else "*" + max(ending[0] if ending else "", extension, key=len)
    parts = [each[0] if len(set(each)) == 1 else "*" for each in zip(*folders, strict=False)]
    if len({len(folder) if folder[0] else 0 for folder in folders}) > 1:
        parts = [*parts[: [*parts, "*"].index("*")], "**"]
    return "/".join([*filter(None, parts), last])


def _group(source: str, advice: Unread, count: int, pattern: str, example: str) -> UnreadGroup:
    return UnreadGroup(
        source=_storable(source),
        pattern=_storable(pattern),
        example=_storable(example),
        count=count,
        advice=_storable(advice.advice),
        warn=advice.warn,
    )


def _storable(text: str) -> str:
    """A file's name need not be valid UTF-8, as the manifest must."""
    return text.encode(errors="backslashreplace").decode()


def _is_clutter(path: str) -> bool:
    return is_clutter(os.path.basename(path))


def _real_path_finder() -> Callable[[str], str]:
    """Like `os.path.realpath`, but it resolves each folder only once."""
    real_folder = functools.cache(os.path.realpath)

    def real_path(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)

    return real_path
