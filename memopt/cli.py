"""The `memopt` command: picks a subcommand, and reports bad input in one line.

A subcommand is a module with `configure(parser)` and `run(args)`, listed in COMMANDS and imported
only when chosen. It reports bad input by raising one of USER_ERRORS. `args.argv` is the command
line, for a subcommand that launches itself again.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from .report.meter import is_out_of_memory
from .terminal import printable

COMMANDS = {
    "profile": ("memopt.report.command", "report a model's memory, with and without memopt"),
    "train": ("memopt.resnet.commands.train", "train, fine-tune or test a ResNet"),
    "classify": ("memopt.resnet.commands.classify", "print the five likeliest classes of images"),
    "extract": ("memopt.resnet.commands.extract", "write the features of images to a file"),
}
USER_ERRORS = (ValueError, OSError, ImportError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def budget(text: str) -> float | int | str:
    """The type of a `--budget`. A bare 1 is all of eager's memory, and not one byte."""
    if text.isdecimal() and text != "1":
        return int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def _hyphenated(argv: list[str]) -> list[str]:
    """`--input_size`, as many training scripts spell their flags, is `--input-size`."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), x) for x in argv[:end]]
    return words + argv[end:]


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="memopt", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.configure(subparser)
            subparser.set_defaults(run=module.run, argv=argv)
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would point to the top level's help, which lists no flags
        subparsers.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return " ".join(line.strip() for line in str(error).split("\n")).strip() or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not fit the locale
    try:
        args = _parse(_hyphenated(list(sys.argv[1:] if argv is None else argv)))
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("memopt: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        expected = isinstance(error, USER_ERRORS) or is_out_of_memory(error)
        if not expected or os.environ.get("MEMOPT_TRACEBACK"):
            raise
        print(f"memopt: error: {printable(_describe(error))}", file=sys.stderr)
        return 1
    return 0
