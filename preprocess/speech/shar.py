"""Lhotse Shar: beside each `cuts.000000.jsonl.gz` lie `recording.000000.tar` and a file for each further field."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.packs import is_gzipped, open_pack, paths_named_like, refuse_if_remote, tar_entries
from feedline.preprocess.speech.records import read_records
from feedline.preprocess.speech.utterances import Packed

_CUTS = re.compile(r"cuts(.*)\.jsonl(\.gz)?")
_FIELD = re.compile(r"\w+((?:[.-].*)?)\.(?:tar|jsonl\.gz)")
_NO_DATA = (".json", ".nometa", ".nodata")


def is_shar(cut: dict[str, Any]) -> bool:
    return bool(cut.get("recording") and cut["recording"]["sources"][0]["type"] == "shar")


def files_by_shard(folder: Path) -> dict[str, list[Path]]:
    """By what their names have between the field and the suffix, such as `.000000`."""
    files = defaultdict(list)
    for path in paths_named_like(_FIELD, folder):
        if match := _FIELD.fullmatch(path.name):
            files[match[1]].append(path)
    return files


class SharShard:
    """The files that go with one manifest of cuts. Each is read when it is first asked for."""

    def __init__(self, cuts: Path, files: dict[str, list[Path]], found: Discovery) -> None:
        """`files` are those of its folder, from `files_by_shard`."""
        self._cuts = cuts
        self._found = found
        self._number = match[1] if (match := _CUTS.fullmatch(cuts.name)) else None
        self._files = files.get(self._number, []) if self._number is not None else []
        refuse_if_remote(path for path in self._files if path.name.startswith("recording."))
        self._tars: dict[Path, dict[str, Packed] | BadFile] = {}
        self._used: set[tuple[Path, str]] = set()
        self._custom: dict[str, dict[str, Any]] | None = None

    def audio(self, field: str, cut_id: str) -> tuple[Path, Packed]:
        if self._number is None:
            raise BadFile(self._cuts, "is part of a Lhotse Shar, and so needs a name like cuts.000000.jsonl.gz")
        tar = self._cuts.with_name(f"{field}{self._number}.tar")
        if tar not in self._tars:
            try:
                self._tars[tar] = self._members(tar)
            except BadFile as error:
                self._tars[tar] = error
        if isinstance(members := self._tars[tar], BadFile):
            raise BadFile(tar, f"{members.reason} (for {cut_id!r})")
        if cut_id not in members:
            raise BadFile(tar, f"has no audio for the cut {cut_id!r}; write the shard again")
        self._used.add((tar, cut_id))
        return tar, members[cut_id]

    def custom(self, cut_id: str) -> dict[str, Any]:
        """The values of the fields that were written as `jsonl`, perhaps later than the cuts."""
        if self._custom is None:
            self._custom = defaultdict(dict)
            for path in self._fields(".jsonl.gz"):
                self._found.mark_read(path)
                with self._found.rejecting_bad_files():
                    for _, record in read_records(path, self._found):
                        self._custom[str(record.pop("cut_id", ""))] |= record
        return self._custom.get(cut_id, {})

    def account_for_tars(self) -> None:
        """Call this once all cuts are read."""
        for tar, members in self._tars.items():
            self._found.mark_read(tar)
            for cut_id, member in members.items() if isinstance(members, dict) else ():
                if (tar, cut_id) not in self._used:
                    self._found.reject(tar / member.name, f"is in no usable cut of {self._cuts.name}; write it again")
        others = [path for path in self._fields(".tar") if path not in self._tars] if self._tars else []
        self._found.mark_clutter(path for path in others if path.name.startswith("features."))
        advice = "if they hold a second signal, name their field in `preprocess.source.columns.target`"
        self._found.leave_unread(others, advice, warn=True)

    def _fields(self, suffix: str) -> list[Path]:
        return [path for path in self._files if path != self._cuts and path.name.endswith(suffix)]

    def _members(self, tar: Path) -> dict[str, Packed]:
        """By the id of the cut."""
        with open_pack(tar) as stream:
            return {
                entry.name.rpartition(".")[0]: Packed(entry.name, entry.offset_data, entry.size, is_gzipped(stream))
                for entry in tar_entries(stream)
                if not entry.name.endswith(_NO_DATA)
            }
