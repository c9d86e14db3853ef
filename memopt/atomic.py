"""Write a file all or nothing."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but a file keeps its old content until the new one is whole.

    A link is written through. A pipe, a device or /dev/stdout is written as it goes.
    """
    try:
        regular = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        regular = True
    if (descriptor := _descriptor(path)) is not None:
        with open(descriptor, "wb", closefd=False) as file:
            yield file
    elif not regular:
        with path.open("wb") as file:
            yield file
    elif path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    else:
        with atomic_replace(path.resolve() if path.is_symlink() else path) as file:
            yield file


@contextmanager
def atomic_replace(path: Path) -> Iterator[BinaryIO]:
    """Put a new file at `path` once it is on the disk. What a link there led to is left alone."""
    # The name is cut so that the longest one allowed still has room for the suffix.
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            _copy_permissions(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def _descriptor(path: Path) -> int | None:
    """The open file that `path` stands for, as /dev/stdout does for 1."""
    if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None


def _copy_permissions(old: Path, new: Path) -> None:
    if not old.exists():
        return
    status = old.stat()
    if os.name == "posix":
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(new, *owner)
    with suppress(OSError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))
