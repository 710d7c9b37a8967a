"""What the training scripts' command lines share."""

import argparse
from pathlib import Path

import feedline


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="override a config key")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_folder(folder: Path) -> None:
    """Before training, so that hours of it are not lost to a bad path."""
    if (folder / "model.keras").exists():
        raise feedline.ConfigError(f"{folder} already holds a model; give --out another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise feedline.SetupError(f"cannot create {folder}: {error.strerror}. Give --out another folder.") from None
