"""The `memopt` command: picks a subcommand, and reports the user's mistakes in one line.

A subcommand is a module here with `configure(parser)` and `run(args)`, imported only when chosen.
`args.argv` is the command line, for a subcommand that launches itself again.
"""

import argparse
import difflib
import errno
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import UsageError, on_command_line
from ..report.meter import is_out_of_memory
from ..sizes import is_unit
from ..terminal import notice, printable

COMMANDS = {
    "profile": "report a model's memory, with and without memopt",
    "train": "train, fine-tune or test a ResNet",
    "classify": "print the likeliest classes of images",
    "extract": "write the features of images to a file",
}
_SIZE_SO_FAR = re.compile(r"--(budget|memory|offload)[=\0][\d.]+$")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")

    def refuse(self, unknown: list[str]) -> NoReturn:
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        flags = [flag for action in shown for flag in action.option_strings[-1:]]
        close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1, 0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        self.error(
            f"unrecognized arguments: {' '.join(unknown)}.{hint} The flags are {', '.join(flags)}"
        )


def _hyphenated(argv: list[str]) -> list[str]:
    """`--input_size`, as many training scripts spell their flags, is `--input-size`."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), x) for x in argv[:end]]
    return _with_whole_sizes(words) + argv[end:]


def _with_whole_sizes(words: list[str]) -> list[str]:
    """`--budget 3.35 GiB` is one size, as memopt prints it."""
    joined: list[str] = []
    for word in words:
        if is_unit(word) and _SIZE_SO_FAR.search("\0".join(joined[-2:])):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="memopt", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"memopt {__version__}")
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
        subparsers.choices[args.command].refuse(unknown)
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
    before = on_command_line.set(True)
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
    finally:
        on_command_line.reset(before)
    return 0
