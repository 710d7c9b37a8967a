"""Pairs audio files with their targets, by the patterns in `preprocess.source.target`."""

from collections.abc import Sequence

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.speech.matches import MatchedFile, MatchedFiles
from feedline.preprocess.speech.utterances import TargetAudio
from feedline.preprocess.spill.hash_index import HashIndex


class TargetFiles:
    """Several audio files may share one target, as the noisy copies of a clean recording do."""

    def __init__(self, matches: MatchedFiles, names: Sequence[str]) -> None:
        """`names` are those that the patterns of the audio and of the targets have in common."""
        self._names = names
        self._matches = matches
        self._index = HashIndex(matches.keys(names))

    def of(self, audio: MatchedFile) -> TargetAudio:
        matches = [self._matches[place] for place in self._index.find(audio.key(self._names))[:2]]
        if len(matches) > 1:
            both = " and ".join(match.path for match in matches)
            advice = "keep one, or write a {name} for what tells them apart in both `audio` and `target`"
            raise BadFile(audio.path, f"has several targets, such as {both}; {advice}")
        if not matches:
            values = zip(self._names, audio.key(self._names), strict=True)
            wanted = " and ".join(f"the {name} {value!r}" for name, value in values)
            raise BadFile(audio.path, f"has no target: no file that fits `target` has {wanted}; add it")
        return TargetAudio.at(matches[0].path)

    def account_for(self, audio: MatchedFiles, found: Discovery) -> None:
        """Reject the targets that no audio file has."""
        keys = HashIndex(audio.keys(self._names))
        for group in self._index.groups():
            for match in map(self._matches.__getitem__, group):
                found.mark_read(match.path)
                if match.key(self._names) not in keys:
                    found.reject(match.path, "is a target with no audio file; add that, or remove the target")
