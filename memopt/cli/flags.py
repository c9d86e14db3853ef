"""What several subcommands read from the command line."""

import argparse
import contextlib
from pathlib import Path

from ..errors import BadInput


def budget(text: str) -> float | int | str:
    """The value of a `--budget`. A bare 1 is all of eager's memory, and not one byte."""
    if text.isdecimal() and text != "1":
        return int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def add_model_and_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint, a run's folder, or a ResNet's state dict")
    parser.add_argument("images", nargs="+", help="image files, or folders to search")
    parser.add_argument("--batch-size", type=int, default=32, help="(default: 32)")
    parser.add_argument("--net-type", help="package.module:function, if that built the model")
    parser.add_argument("--n-gpu", type=int, choices=(0, 1), help="0 for the CPU")


def check_output(path: Path) -> None:
    """Refuse a file that has no place, before the long work and not after it."""
    if path.is_dir():
        raise BadInput(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}: there is no folder {path.parent}.")
