"""What the corpus layouts share."""

from pathlib import Path

AUDIO_SUFFIXES = (".flac", ".wav")
OTHER_AUDIO_SUFFIXES = (".aac", ".aif", ".aiff", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wma")


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def tidy(text: str) -> str:
    """Single spaces between words. Nothing else in a transcript is changed."""
    return " ".join(text.split())
