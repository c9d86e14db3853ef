"""The `memopt` command: picks a subcommand, and reports the user's mistakes in one line.

A subcommand is a module here with `configure(parser)` and `run(args)`, imported only when chosen.
`args.argv` is the command line, for a subcommand that launches itself again.
"""

import argparse
import errno
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import UsageError
from ..report.meter import is_out_of_memory
from ..terminal import notice, printable

COMMANDS = {
    "profile": "report a model's memory, with and without memopt",
    "train": "train, fine-tune or test a ResNet",
    "classify": "print the five likeliest classes of images",
    "extract": "write the features of images to a file",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _hyphenated(argv: list[str]) -> list[str]:
    """`--input_size`, as many training scripts spell their flags, is `--input-size`."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), x) for x in argv[:end]]
    return words + argv[end:]


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="memopt", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = subparsers.add_parser(
            name, help=summary, description=sentence, allow_abbrev=False
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run, argv=argv)
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would point to the top level's help, which lists no flags
        subparsers.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _one_line(error: Exception) -> str | None:
    """What to tell the user, or None for a bug, which keeps its traceback."""
    if isinstance(error, OSError) and error.filename is not None:  # the system refused that file
        return f"{error.filename}: {error.strerror}."
    disk_is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if isinstance(error, UsageError) or disk_is_full or is_out_of_memory(error):
        return re.sub(r"\s*\n\s*", " ", str(error)).strip() or type(error).__name__
    return None


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not fit the locale
    try:
        args = _parse(_hyphenated(list(sys.argv[1:] if argv is None else argv)))
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        notice("interrupted")
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (line := _one_line(error)) is None or os.environ.get("MEMOPT_TRACEBACK"):
            raise
        notice(f"error: {line}")
        return 1
    return 0
