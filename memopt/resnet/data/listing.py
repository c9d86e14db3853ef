"""Finding the images in a folder, and accounting for all else that it holds."""

import os
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# Pillow cannot decode HEIC. It is listed so that each such photo is named.
_EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff"}
    | {".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".pnm", ".ppm"}
)
_LITTER = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
)


@dataclass(frozen=True)
class Listing:
    images: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # of what was passed over

    def explain(self, problem: str) -> str:
        return "; ".join([problem, *self.notices]) + "."


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def leads_to_parent(folder: Path) -> bool:
    """Whether this is a link to a folder that it lies in."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in folder.absolute().parents)


def passed_over(paths: Sequence[Path], noun: str, reason: str) -> list[str]:
    """A notice that counts `paths` and names the first, or none if there are none."""
    if len(paths) > 1:
        return [f"passed over {len(paths)} {noun}s {reason}, such as {min(paths)}"]
    return [f"passed over 1 {noun} {reason}: {path}" for path in paths]


def describe_skipped(count: int) -> str:
    return f"{count} unreadable image{'' if count == 1 else 's'} skipped"


def list_images(root: Path, *, repeats: bool = False) -> Listing:
    """Follows links, but never to a parent. Unless `repeats`, it reads each folder only once."""
    images: list[Path] = []
    others: list[Path] = []
    repeated: list[Path] = []
    closed: list[Path] = []
    seen: set[Path] = set()
    folders = deque([root])
    while folders:
        folder = folders.popleft()
        real = folder.resolve()
        if (real in seen and not repeats) or (folder != root and leads_to_parent(folder)):
            repeated.append(folder)
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except PermissionError:
            closed.append(folder)
            continue
        for entry in entries:
            path = folder / entry.name
            if is_litter(entry.name):
                continue
            if entry.is_symlink() and os.path.isdir(path):
                folders.append(path)  # last, so that a folder is found under its own name
            elif entry.is_dir(follow_symlinks=False):
                folders.appendleft(path)
            else:
                (images if path.suffix.lower() in _EXTENSIONS else others).append(path)

    kinds = Counter(path.suffix.lower() or "none" for path in others).most_common(5)
    extensions = ", ".join(f"{count} {suffix}" for suffix, count in kinds)
    notices = passed_over(others, "file", f"without an image's extension ({extensions})")
    notices += passed_over(repeated, "linked folder", "that would repeat images")
    notices += passed_over(closed, "folder", "that may not be read")
    return Listing(sorted(images), notices)
