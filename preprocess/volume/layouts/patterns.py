"""The path patterns that a source gives under `images`, `labels`, `target` and `landmarks`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from feedline.config.path_pattern import PathPattern, has_wildcard
from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.sources.archive import sandbox_of
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import check_field_name
from feedline.preprocess.sources.patterns import find_matches, require_matches
from feedline.preprocess.sources.split_names import split_in_cell
from feedline.preprocess.sources.walk import describe_files
from feedline.preprocess.volume.cases import VolumeSource, refuse_dicom_annotations
from feedline.preprocess.volume.files import LANDMARK_SUFFIXES, suffix_of
from feedline.preprocess.volume.matching import (
    CaseJoiner,
    MatchedCase,
    PatternMatches,
    match_volumes,
    with_paths_in_stamp,
)

KEYS = ("images", "labels", "target", "landmarks")
_OWN_NAMES = ("id", "split", "subject")
# What stands for the first pattern where a layout finds the images.
_ID = PathPattern("{id}")


class PatternLayout:
    """The files that each of a source's patterns fits."""

    def __init__(self, source: SourceSettings, files: list[Path], found: Discovery) -> None:
        self._source = source
        self._found = found
        given = [(key, pattern) for key in KEYS for pattern in source.patterns(key)]
        self._first = next(iter(source.patterns("images")), _ID)
        self._check(given)
        self._root = _root_for(given[0][1], source.root, files)
        matches = _without_overlaps([self._match(key, pattern, files) for key, pattern in given])
        self._matches = {
            key: [each for (own, _), each in zip(given, matches, strict=True) if own == key] for key in KEYS
        }
        self._joiner = CaseJoiner(self._root, found)

    def files(self) -> set[Path]:
        return {match.path for each in itertools.chain(*self._matches.values()) for match in each.matches}

    def cases(self) -> list[VolumeSource]:
        """Those of the patterns under `images`."""
        self._require_shared_names(len(self._matches["images"][0].matches))
        cases = []
        for case, values in self._joiner.join_channels(self._matches["images"]):
            with self._found.rejecting_bad_files():
                cases.append(MatchedCase(_with_values(case, dict(values)), values))
        return self._complete(cases)

    def add_to(self, cases: list[VolumeSource]) -> list[VolumeSource]:
        """Give labels, targets and landmarks to cases whose images a layout has found."""
        self._require_shared_names(len(cases))
        # A name of a pattern takes no slash.
        last_parts = [case.id.rpartition("/")[2] for case in cases]
        ids = last_parts if len(set(last_parts)) == len(cases) else [case.id for case in cases]
        return self._complete([MatchedCase(case, {"id": name}) for case, name in zip(cases, ids, strict=True)])

    def _complete(self, cases: list[MatchedCase]) -> list[VolumeSource]:
        if labels := self._matches["labels"]:
            cases = self._joiner.join_labels(cases, labels, self._first)
            self._require_any("labels", cases, lambda case: case.has_label_map)
        if targets := self._matches["target"]:
            cases = self._joiner.join_targets(cases, targets, self._first)
            self._require_any("target", cases, lambda case: bool(case.targets))
        for landmarks in self._matches["landmarks"]:
            cases = self._joiner.join_landmarks(cases, landmarks, self._first)
            self._require_any("landmarks", cases, lambda case: bool(case.landmark_file))
        return [with_paths_in_stamp(case, self._root) for case, _ in cases]

    def _match(self, key: str, pattern: PathPattern, files: list[Path]) -> PatternMatches:
        if key == "landmarks":
            fitting = find_matches(pattern, self._root, files)
            result = PatternMatches(pattern, [each for each in fitting if suffix_of(each.path) in LANDMARK_SUFFIXES])
        else:
            result = match_volumes(pattern, self._root, files)
        if not result.matches:
            others = [match.path for match in require_matches(key, pattern, self._root, files)]
            wanted = f"one of {', '.join(LANDMARK_SUFFIXES)}" if key == "landmarks" else "a volume"
            raise ConfigError(
                f"`preprocess.source.{key}`: the pattern {pattern.text!r} fits {describe_files(others)} below "
                f"{self._root}, such as {others[0].name!r}, and none is {wanted}. Correct the pattern."
            )
        return result

    def _check(self, given: Sequence[tuple[str, PathPattern]]) -> None:
        source = self._source
        if not source.root.is_dir():
            raise ConfigError(
                f"`preprocess.source.{given[0][0]}` holds patterns, and {source.root} is a file. "
                "Set `path` to the folder that they lie below."
            )
        if source.layout and source.patterns("images"):
            raise ConfigError(
                "`preprocess.source`: `layout` and the patterns in `images` both find the images. Keep one."
            )
        if len(source.patterns("landmarks")) > 1:
            raise ConfigError("`preprocess.source.landmarks` takes one pattern, since a volume has one landmark file.")
        for name in set(self._first.names) - set(_OWN_NAMES):
            try:
                check_field_name(name, self._found.columns.reserved)
            except ValueError as error:
                raise ConfigError(f"`preprocess.source.images`: {{{name}}} in {self._first.text!r} {error}") from None
        for key, pattern in given:
            if unknown := [name for name in pattern.names if name in _OWN_NAMES and name not in self._first.names]:
                raise ConfigError(
                    f"`preprocess.source.{key}`: {pattern.text!r} has {{{unknown[0]}}}, and no first pattern of "
                    "`images` gives it. Write it in both, or put * in its place."
                )

    def _require_shared_names(self, examples: int) -> None:
        """Otherwise every image would get the same files."""
        others = [(key, each.pattern) for key in KEYS for each in self._matches[key] if each.pattern != self._first]
        for key, pattern in others if examples > 1 else ():
            if has_wildcard(pattern.text) and not set(pattern.names) & set(self._first.names):
                raise ConfigError(
                    f"`preprocess.source.{key}`: nothing in {pattern.text!r} says which image a file goes with. "
                    "Write {id} for the part that their paths share, here and in the first pattern of `images`."
                )

    def _require_any(self, key: str, cases: list[MatchedCase], has_file: Callable[[VolumeSource], bool]) -> None:
        if cases and not any(has_file(case) for case, _ in cases):
            refuse_dicom_annotations(self._found)
            pattern, (match, *_) = self._matches[key][0]
            raise DataError(
                f"`preprocess.source.{key}`: no file that fits {pattern.text!r} goes with an image. The path of "
                f"{match.path} gives {match.values}, and that of {cases[0].case.path} gives {cases[0].values}. "
                "Write patterns for both, under `images` too, whose names take the same text."
            )


def _root_for(pattern: PathPattern, root: Path, files: list[Path]) -> Path:
    """An archive is read from its one top folder, and a pattern may start with that folder all the same."""
    sandbox = sandbox_of(root)
    above = [folder for folder in root.parents if sandbox and folder.is_relative_to(sandbox)]
    paths = [*files, *{path.parent for path in files}] if above else []
    return next((folder for folder in (root, *above) if find_matches(pattern, folder, paths)), root)


def _without_overlaps(all_matches: list[PatternMatches]) -> list[PatternMatches]:
    """A file that fits both `{id}.nii` and `{id}_seg.nii` belongs to the narrower pattern."""
    paths = [{match.path for match in each.matches} for each in all_matches]
    taken = [set[Path]() for _ in paths]
    for one, other in itertools.permutations(range(len(paths)), 2):
        if paths[other] < paths[one]:
            taken[one] |= paths[other]
    for one, other in itertools.combinations(range(len(paths)), 2):
        if both := (paths[one] - taken[one]) & (paths[other] - taken[other]):
            raise ConfigError(
                f"`preprocess.source`: {min(both)} fits both {all_matches[one].pattern.text!r} and "
                f"{all_matches[other].pattern.text!r}. Narrow one of them."
            )
    result = []
    for (pattern, matches), others in zip(all_matches, taken, strict=True):
        if not (own := [match for match in matches if match.path not in others]):
            raise ConfigError(f"`preprocess.source`: each file that fits {pattern.text!r} fits a narrower pattern too.")
        result.append(PatternMatches(pattern, own))
    return result


def _with_values(case: VolumeSource, values: dict[str, str]) -> VolumeSource:
    """Apply what the names of the first pattern took."""
    try:
        split = split_in_cell(values.get("split"), Path(case.path), 0)
    except BadFile:
        raise BadFile(case.path, f"{values['split']!r} cannot name a split; use letters, digits, - and _") from None
    labels = {"subject": values["subject"]} if "subject" in values else {}
    fields = {name: value for name, value in values.items() if name not in _OWN_NAMES}
    return replace(case, split=split, labels=labels).with_fields(fields)
