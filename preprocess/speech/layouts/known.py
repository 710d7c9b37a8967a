"""The corpora that path patterns describe. To add one, list it here and in `discover.py`."""

import re
from pathlib import Path

from feedline.preprocess.sources.discovery import Unread
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, stem_of
from feedline.preprocess.speech.layouts.corpus import Corpus
from feedline.preprocess.speech.text_lists import read_ljspeech_list, read_spaced_list
from feedline.preprocess.speech.transcripts import is_json_with_text, is_like_timit, read_json, read_timit
from feedline.utils.textfile import read_head

_LIBRIVOX_TABLES = ("BOOKS.txt", "CHAPTERS.txt", "SPEAKERS.txt")
_WRITE_IT_IN = "has no transcript, unlike other files; write its text in "
_ADD_A_LINE = "has no transcript; add a line "


def is_ljspeech_list(path: Path) -> bool:
    return path.name.lower() == "metadata.csv" and bool(re.search(r"^[^|,;\n]+\|", read_head(path), re.MULTILINE))


def _is_mls_list(path: Path) -> bool:
    return bool(re.search(r"^[ \t]*\d+_\d+_\d+\s", read_head(path), re.MULTILINE))


def _timit_speaker(path: str) -> str | None:
    folder = Path(path).parent
    return folder.name if re.fullmatch(r"dr\d", folder.parent.name.lower()) else None


TEXT_BESIDE_AUDIO = Corpus(
    "folder",
    "x.txt beside x.wav",
    audio=("{id}",),
    transcripts=("{id}.txt",),
    without_text=_WRITE_IT_IN + "<stem>.txt",
)

LIBRISPEECH = Corpus(
    "librispeech",
    ".trans.txt",
    audio=("*",),
    transcripts=("*.trans.txt",),
    without_text=_ADD_A_LINE + "`<stem> TEXT` to the .trans.txt beside it",
    read_list=read_spaced_list,
    has_own_names=True,
    has_subsets=True,
    stem_is_id=True,
    speaker=lambda path: stem_of(path).split("-")[0],
    clutter=_LIBRIVOX_TABLES,
)

VYSTADIAL = Corpus(
    "vystadial",
    ".wav.trn",
    audio=("{id}",),
    transcripts=tuple(f"{{id}}{suffix}.trn" for suffix in AUDIO_SUFFIXES),
    without_text=_WRITE_IT_IN + "<name>.trn",
    has_own_names=True,
)

TIMIT = Corpus(
    "timit",
    "SA1.TXT with sample numbers",
    audio=("{id}.wav", "{id}"),  # A common copy has SA1.WAV.wav beside SA1.WAV.
    transcripts=("{id}.txt",),
    without_text=_WRITE_IT_IN + "<stem>.TXT",
    read=read_timit,
    is_own=is_like_timit,
    speaker=_timit_speaker,
    copies=Unread("they are converted copies of audio that is read; `preprocess.source.audio` can name them", False),
    unused=dict.fromkeys(("*.phn", "*.wrd"), "to take them as the text, name them in `preprocess.source.transcripts`"),
    clutter=("PROMPTS.txt", "SPKRINFO.txt", "SPKRSENT.txt", "TIMITDIC.txt", "*.doc", "train_data.csv", "test_data.csv"),
)

LIBRITTS = Corpus(
    "libritts",
    ".normalized.txt",
    audio=("{speaker}/*/{speaker}_*",),
    transcripts=("*/*/{id}.normalized.txt",),
    without_text=_WRITE_IT_IN + "<stem>.normalized.txt",
    has_subsets=True,
    unused={
        "*.original.txt": "for the text as written, add "
        '`audio: "**/{split}/{speaker}/*/*.wav", transcripts: "**/{id}.original.txt"` to the source'
    },
    clutter=(
        *_LIBRIVOX_TABLES,
        *("*.trans.tsv", "*.book.tsv", "NOTE.txt", "speakers.tsv", "reader_book.tsv", "eval_sentences10.tsv"),
    ),
)

VCTK = Corpus(
    "vctk",
    "wav48/ and txt/",
    audio=("wav48*/{speaker}/{id}_mic*", "wav48*/{speaker}/{id}"),
    transcripts=("txt/{speaker}/{id}.txt",),
    without_text="has no transcript, like all of speaker p315 in the download; write it in txt/, or remove the file",
    copies=Unread(
        "they repeat utterances that are read; for the second microphone instead, add "
        '`audio: "**/{speaker}/{id}_mic2.flac", transcripts: "**/txt/{speaker}/{id}.txt"` to the source',
        warn=True,
    ),
    clutter=("speaker-info.txt", "p376_295.raw"),
)

LJSPEECH = Corpus(
    "ljspeech",
    "wavs/ and a metadata.csv of ID|TEXT",
    audio=("wavs/*",),
    transcripts=("metadata.csv",),
    without_text=_ADD_A_LINE + "`<stem>|TEXT` to metadata.csv",
    read_list=read_ljspeech_list,
    is_own=is_ljspeech_list,
)

MLS = Corpus(
    "mls",
    "audio/ and transcripts.txt",
    audio=("audio/{speaker}/*/*",),
    transcripts=("transcripts.txt",),
    without_text=_ADD_A_LINE + "`<stem> TEXT` to transcripts.txt",
    read_list=read_spaced_list,
    is_own=_is_mls_list,
    has_subsets=True,
    unused={"handles.txt": "they list its small training sets; `preprocess.splits` takes each line as `*/LINE`"},
    clutter=("segments.txt", "metainfo.txt"),  # The clips are cut already.
)

AISHELL = Corpus(
    "aishell",
    "aishell_transcript_v0.8.txt",
    audio=("wav/*/{speaker}/*",),
    transcripts=("transcript/aishell_transcript_v0.8.txt",),
    without_text=_ADD_A_LINE + "`<stem> TEXT` to aishell_transcript_v0.8.txt",
    read_list=read_spaced_list,
    has_subsets=True,
    has_one_list=True,
    clutter=("wav/{speaker}.tar.gz",),
    without_audio="has AISHELL's transcripts, but no audio in wav/SPLIT/SPEAKER. The download holds an archive for "
    "each speaker; unpack each of those in wav/, and give the folder as the source.",
)

WEBDATASET = Corpus(
    "webdataset",
    "x.json with a text beside x.flac",
    audio=("{id}",),
    transcripts=("{id}.json",),
    without_text=_WRITE_IT_IN + "<stem>.json",
    read=read_json,
    is_own=is_json_with_text,
)
