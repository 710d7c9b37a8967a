"""Makes cases of the files that path patterns fit: a channel for each pattern, a label map or masks, and landmarks."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from feedline.config.path_pattern import PathPattern
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.patterns import Match, MatchIndex, find_matches
from feedline.preprocess.sources.source import digest
from feedline.preprocess.volume import files as names
from feedline.preprocess.volume.cases import VolumeSource, case_of, first_file, volumes_among
from feedline.preprocess.volume.label_values import classes_in_order, with_masks
from feedline.preprocess.volume.scan import Image


class MatchedCase(NamedTuple):
    case: VolumeSource
    values: Mapping[str, str]
    """The text that each name of its first pattern took. Its other files are found by these."""


class PatternMatches(NamedTuple):
    pattern: PathPattern
    matches: list[Match]


def match_volumes(pattern: PathPattern, root: Path, files: Sequence[Path]) -> PatternMatches:
    """The files of volumes that fit. A DICOM file also fits if its folder does."""
    folders = {match.path: match.values for match in find_matches(pattern, root, {path.parent for path in files})}
    values = {path: folders[path.parent] for path in files if path.parent in folders and names.is_dicom(path)}
    for path, own in find_matches(pattern, root, files):
        if names.is_image(path):
            values[names.header_for(path)] = own
        elif names.suffix_of(path) in (*names.DATA_SUFFIXES, *names.UNSUPPORTED_SUFFIXES):  # They are rejected later.
            values[path] = own
    return PatternMatches(pattern, list(itertools.starmap(Match, values.items())))


def with_paths_in_stamp(case: VolumeSource, root: Path) -> VolumeSource:
    """Another pattern may choose another file of the same size and time, as all files of an archive have one time."""
    paths = [first_file(image) for image in case.all_images()]
    return replace(case, content=digest([str(path).removeprefix(str(root)) for path in paths]))


class CaseJoiner:
    """Joins files whose patterns took the same text for every name that they share with the first pattern."""

    def __init__(self, root: Path, found: Discovery) -> None:
        self._root = root
        self._found = found
        self._images: dict[Path, Image] = {}
        self._names: dict[Path, str] = {}
        self._rejected: set[frozenset[tuple[str, str]]] = set()

    def join_channels(self, channels: Sequence[PatternMatches]) -> list[MatchedCase]:
        """A case for each volume of the first pattern that has one volume in each of the others."""
        first, *others = map(self._volumes, channels)
        indexes = [MatchIndex(*each, first.pattern.names) for each in others]
        by_id = defaultdict(list)
        for match in first.matches:
            by_id[match.values.get("id") or self._names[match.path]].append(match)
        cases = []
        for name, (match, *rivals) in by_id.items():
            candidates = [index.find(match.values) for index in indexes]
            if rivals:
                for each in (match, *rivals):
                    self._reject(
                        each,
                        f"duplicate id: {1 + len(rivals)} volumes that fit {first.pattern.text!r} would be {name!r}; "
                        "narrow the pattern, or if they are channels, write a pattern for each",
                    )
                continue
            with self._rejecting(match):
                images = [self._images[match.path]]
                for other, options in zip(others, candidates, strict=True):
                    if not options:
                        cause = f"its channel {_filled_in(other.pattern, match.values)!r} is missing"
                        raise BadFile(match.path, f"{cause}; add it, or remove the case")
                    images.append(self._images[self._only(options, "channel", match.path)])
                cases.append(MatchedCase(case_of(name, *images), match.values))
        for index in indexes:
            self._reject_orphans(index, first.pattern)
        return cases

    def join_labels(
        self,
        cases: Sequence[MatchedCase],
        labels: Sequence[PatternMatches],
        first: PathPattern,
        order: Callable[[set[str]], Sequence[str]] = classes_in_order,
    ) -> list[MatchedCase]:
        """One pattern names a label map. Several, or one with a name that `first` lacks, name a mask for each class."""
        labels = list(map(self._volumes, labels))
        indexes = [MatchIndex(*each, first.names) for each in labels]
        classes: list[str] = []
        class_of: dict[Path, str] = {}
        for pattern, matches in labels:
            further = [name for name in pattern.names if name not in first.names]
            own = {path: "/".join(values[name] for name in further) or pattern.text for path, values in matches}
            classes += order(set(own.values())) if further else [pattern.text]
            class_of |= own
        is_label_map = classes == [labels[0].pattern.text]
        classes = list(dict.fromkeys(classes))
        result = []
        for case, values in cases:
            candidates = defaultdict(list)
            for match in (match for index in indexes for match in index.find(values)):
                candidates[class_of[match.path]].append(match)
            with self._rejecting(Match(Path(case.path), dict(values))):
                images = {name: self._images[self._only(each, "label", case.path)] for name, each in candidates.items()}
                if is_label_map or not images:
                    labelled = replace(case, label=next(iter(images.values()), None))
                else:
                    labelled = with_masks(case, images, classes)
                result.append(MatchedCase(labelled, values))
        for index in indexes:
            self._reject_orphans(index, first)
        return result

    def join_targets(
        self, cases: Sequence[MatchedCase], channels: Sequence[PatternMatches], first: PathPattern
    ) -> list[MatchedCase]:
        """A case has a volume for each of the patterns, or for none."""
        indexes = [MatchIndex(*self._volumes(each), first.names) for each in channels]
        result = []
        for case, values in cases:
            candidates = [index.find(values) for index in indexes]
            with self._rejecting(Match(Path(case.path), dict(values))):
                if any(candidates) and not all(candidates):
                    missing = _filled_in(channels[candidates.index([])].pattern, values)
                    raise BadFile(case.path, f"its target {missing!r} is missing; add it, or remove the case")
                targets = [self._images[self._only(each, "target", case.path)] for each in candidates if each]
                result.append(MatchedCase(replace(case, targets=tuple(targets)), values))
        for index in indexes:
            self._reject_orphans(index, first)
        return result

    def join_landmarks(
        self, cases: Sequence[MatchedCase], landmarks: PatternMatches, first: PathPattern
    ) -> list[MatchedCase]:
        self._found.mark_read(*(match.path for match in landmarks.matches))
        index = MatchIndex(*landmarks, first.names)
        result = []
        for case, values in cases:
            with self._rejecting(Match(Path(case.path), dict(values))):
                path = self._only(options, "landmarks", case.path) if (options := index.find(values)) else None
                result.append(MatchedCase(replace(case, landmark_file=path), values))
        self._reject_orphans(index, first)
        return result

    def _volumes(self, files: PatternMatches) -> PatternMatches:
        """With one match for each DICOM series, in place of one for each of its slices."""
        groups = defaultdict(list)
        for path, values in files.matches:
            groups[tuple(values.items())].append(path)
        matches = []
        for key, paths in groups.items():
            for name, image in volumes_among(self._root, paths, self._found):
                path = first_file(image)
                is_whole_file = image.slices == (path,) and bool(find_matches(files.pattern, self._root, [path]))
                self._images[path] = image._replace(path=path) if is_whole_file else image
                self._names[path] = name
                matches.append(Match(path, dict(key)))
        return PatternMatches(files.pattern, matches)

    def _only(self, candidates: Sequence[Match], what: str, owner: Path | str) -> Path:
        if len(candidates) > 1:
            choices = " or ".join(str(match.path.relative_to(self._root)) for match in candidates[:3])
            raise BadFile(owner, f"its {what} could be {choices}; keep one, or narrow the pattern")
        return candidates[0].path

    @contextlib.contextmanager
    def _rejecting(self, match: Match) -> Iterator[None]:
        try:
            yield
        except BadFile as error:
            self._reject(match, error.reason)

    def _reject(self, match: Match, reason: str) -> None:
        self._found.reject(self._images[match.path].path if match.path in self._images else match.path, reason)
        pairs = match.values.items()
        subsets = (itertools.combinations(pairs, size) for size in range(len(pairs) + 1))
        self._rejected.update(map(frozenset, itertools.chain.from_iterable(subsets)))

    def _reject_orphans(self, index: MatchIndex, first: PathPattern) -> None:
        """A case is rejected once, however many files it has, since `max_rejected` counts rejections."""
        for path, values in index.without_example():
            shared = {name: values[name] for name in index.common_names}
            if frozenset(shared.items()) not in self._rejected:
                reason = f"its image {_filled_in(first, shared)!r} is missing; add the image, or remove this"
                self._reject(Match(path, shared), reason)


def _filled_in(pattern: PathPattern, values: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), pattern.text).removeprefix("**/")
