"""A plain folder of audio, nested to any depth. `NAME.txt` beside `NAME.wav` is its transcript."""

from feedline.config.source import SourceSettings
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.split_names import split_folder_finder
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.files import audio_files
from feedline.preprocess.speech.layouts.corpus import id_from_path
from feedline.preprocess.speech.layouts.known import TEXT_BESIDE_AUDIO
from feedline.preprocess.speech.utterances import add_utterance

MARKER = "audio files, with or without a .txt each"


def recognises(source: SourceSettings, files: FileList) -> bool:
    return bool(audio_files(files))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    if TEXT_BESIDE_AUDIO.has_pairs(source, files):
        return TEXT_BESIDE_AUDIO.discover(source, files, found)
    root = folder_of(source)
    audio = audio_files(files)
    split_of_file = split_folder_finder(audio.names(), root)
    for path in audio.names():
        add_utterance(found, id_from_path(path, root), path, split=split_of_file(path))
