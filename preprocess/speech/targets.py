"""Pairs audio files with their targets, by the patterns in `preprocess.source.target`."""

from collections.abc import Sequence
from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.patterns import Match
from feedline.preprocess.speech.pairing import grouped, key_of
from feedline.preprocess.speech.utterances import TargetAudio


class TargetFiles:
    """Several audio files may share one target, as the noisy copies of a clean recording do."""

    def __init__(self, matches: list[Match], names: Sequence[str]) -> None:
        """`names` are those that the patterns of the audio and of the targets have in common."""
        self._names = names
        self._matches = grouped(matches, names)

    def of(self, audio: Match) -> TargetAudio:
        matches = self._matches.get(key_of(audio, self._names), [])
        if len(matches) > 1:
            both = " and ".join(str(match.path) for match in matches[:2])
            advice = "keep one, or write a {name} for what tells them apart in both `audio` and `target`"
            raise BadFile(audio.path, f"has several targets, such as {both}; {advice}")
        if not matches:
            values = zip(self._names, key_of(audio, self._names), strict=True)
            wanted = " and ".join(f"the {name} {value!r}" for name, value in values)
            raise BadFile(audio.path, f"has no target: no file that fits `target` has {wanted}; add it")
        return TargetAudio.at(matches[0].path)

    def account_for(self, audio: list[Match], found: Discovery) -> None:
        """Reject the targets that no audio file has."""
        keys = {key_of(match, self._names) for match in audio}
        for key, matches in self._matches.items():
            paths: list[Path] = [match.path for match in matches]
            found.mark_read(*paths)
            for path in () if key in keys else paths:
                found.reject(path, "is a target with no audio file; add that, or remove the target")
