"""memopt's exceptions and its warning, and how their messages name a setting."""

from contextvars import ContextVar

from .sizes import format_bytes, format_needed

on_command_line = ContextVar("on_command_line", default=False)


def worded(for_python: str, for_command: str) -> str:
    """The advice that the reader can follow: in a program, or with the `memopt` command."""
    return for_command if on_command_line.get() else for_python


def setting(name: str) -> str:
    """`input_size` in a program, and `--input-size` on the command line."""
    return worded(name, "--" + name.replace("_", "-"))


class UsageError(Exception):
    """A mistake that the user can mend. The `memopt` command prints it in one line."""


class BadInput(UsageError, ValueError):
    """A wrong argument, model or file."""


class MissingFile(UsageError, FileNotFoundError):
    """A file or folder that the user named is not there."""


class MissingPackage(UsageError, ImportError):
    """An extra, or the user's own code, cannot be imported."""


class TooLittleHostMemory(UsageError, MemoryError):
    def __init__(self, needed_bytes: int, available_bytes: float) -> None:
        super().__init__(needed_bytes, available_bytes)

    def __str__(self) -> str:
        needed, available = self.args
        return (
            f"What does not fit the card needs {format_bytes(needed)} ({needed} bytes) more of the "
            f"host's memory, but this process can have only {format_bytes(available)}"
        )


class BudgetError(BadInput):
    """No plan fits the budget. `minimum_bytes` is the smallest budget that one does."""

    def __init__(self, budget_bytes: int, minimum_bytes: int, culprit: str) -> None:
        super().__init__(budget_bytes, minimum_bytes, culprit)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        budget, minimum, culprit = self.args
        return (
            f"A budget of {format_bytes(budget)} is too small: the smallest plan needs "
            f"{format_needed(minimum)} ({minimum} bytes), at {culprit}. "
            "Raise the budget or shrink the batch."
        )


class CapError(BudgetError):
    """The job does not fit `memory`. `minimum_bytes` is the smallest cap that it does."""

    def __str__(self) -> str:
        cap, minimum, culprit = self.args
        return (
            f"A memory cap of {format_bytes(cap)} is too small: the job needs at least "
            f"{format_needed(minimum)} ({minimum} bytes), at {culprit}. "
            "Raise the cap or shrink the batch."
        )


class MemoptWarning(UserWarning):
    """A call ran eagerly or over its budget, or a model was not loaded as it should be."""


class Unsupported(Exception):
    """A graph that memopt cannot plan. It runs eagerly, with this as the reason."""


def first_line(error: object) -> str:
    """What another library's error says, short enough to quote."""
    return str(error).strip().partition("\n")[0][:200]
