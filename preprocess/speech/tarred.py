"""NeMo's tarred datasets, whose manifests name the members of `audio_0.tar`, `audio_1.tar` and so on."""

import os
import re
import tarfile
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import composed
from feedline.preprocess.sources.packs import paths_named_like
from feedline.preprocess.speech.utterances import TarMember
from feedline.preprocess.spill.containers import SpillingDict
from feedline.preprocess.spill.texts import hash_of, hashes_of, is_among

SHARDED_MANIFESTS = "sharded_manifests"
_TAR = re.compile(r"audio_\d+\.tar")
_CLUTTER = re.compile(r"metadata(_version_\d+)?\.yaml|audio_\d+\.index")
# A file is packed once, and its further segments are listed as NAME-sub1.wav, NAME-sub2.wav.
_FURTHER_SEGMENT = re.compile(r"-sub\d+$")


def folder_of_tars(manifest: Path) -> Path:
    return manifest.parent.parent if manifest.parent.name == SHARDED_MANIFESTS else manifest.parent


class TarredAudio:
    """The members of the tars in one folder. They are listed only when one is asked for."""

    def __init__(self, folder: Path, found: Discovery) -> None:
        self._found = found
        self.tars = paths_named_like(_TAR, folder)
        self._used_hashes = array("q")

    def find(self, name: str, listing: Path, line: int) -> tuple[Path, TarMember]:
        stem, extension = os.path.splitext(composed(name))
        namesakes = self._members.get(stem) or self._members.get(_FURTHER_SEGMENT.sub("", stem), {})
        # `--force_codec` may change a member's extension and leave the manifest's.
        if len(namesakes) == 1:
            (extension,) = namesakes
        if extension not in namesakes:
            where = "is neither a file nor in an audio_*.tar beside it"
            raise BadFile(name, f"is named in line {line} of {listing}, and {where}; add the tar that holds it")
        self._used_hashes.append(hash_of(namesakes[extension]))
        number, member = namesakes[extension]
        return self.tars[number], member

    def account_for(self, files: FileList) -> None:
        """Call this once all manifests are read. A manifest given as the source is free to pick some of the members."""
        if not self._used_hashes:
            return
        candidates = files.with_endings(".yaml", ".index")
        self._found.mark_clutter(path for path in candidates if _CLUTTER.fullmatch(path.name))
        self._found.mark_read(*self.tars)
        if self.tars[0] in files.with_endings(".tar"):
            is_unused = ~is_among(hashes_of(self._all_members()), np.asarray(self._used_hashes))
            for number, member in compress(self._all_members(), is_unused) if is_unused.any() else ():
                self._found.reject(self.tars[number] / member.name, "has no transcript: no manifest names it; add it")

    def _all_members(self) -> Iterator[tuple[int, TarMember]]:
        return (each for namesakes in self._members.values() for each in namesakes.values())

    @cached_property
    def _members(self) -> SpillingDict[dict[str, tuple[int, TarMember]]]:
        """By stem, and then by extension, each with the number of its tar."""
        members = SpillingDict[dict[str, tuple[int, TarMember]]]()
        for number, tar in enumerate(self.tars):
            with self._found.rejecting_bad_files():
                for member in _list_members(tar):
                    stem, extension = os.path.splitext(composed(member.name))
                    namesakes = members.get(stem, {})
                    namesakes.setdefault(extension, (number, member))
                    members[stem] = namesakes
        return members


def _list_members(path: Path) -> list[TarMember]:
    try:
        with tarfile.open(path, "r:") as tar:
            entries = [entry for entry in tar if entry.isfile() and not entry.issparse()]
    except (tarfile.TarError, OSError) as error:
        raise BadFile(path, f"is damaged, cut short or compressed ({error!s:.100}); replace it") from None
    if not entries:
        raise BadFile(path, "holds no files, or lies behind a URL, where tars are not opened; use a local copy")
    return [TarMember(entry.name.removeprefix("./"), entry.offset_data, entry.size) for entry in entries]


def read_member(path: Path, member: TarMember) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(member.offset)
            return file.read(member.size)
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror}); check the path and its permissions") from None
