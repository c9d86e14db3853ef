"""`train/` and `val/`, each with a folder of images for every class."""

import unicodedata
from pathlib import Path

from PIL import Image

from ...errors import BadInput, MissingFile
from .images import read_image
from .listing import is_litter, leads_to_parent, list_images, passed_over


def normal_name(name: str) -> str:
    """One spelling everywhere: macOS splits an accent in two, and an ASCII locale escapes it."""
    unescaped = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", unescaped)


def _subfolders(root: Path) -> list[str]:
    return sorted(
        path.name
        for path in root.iterdir()
        if path.is_dir() and not is_litter(path.name) and not leads_to_parent(path)
    )


def subfolder(root: Path, name: str) -> Path:
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise MissingFile(f"The data folder {root} {problem}.")
    if not (root / name).is_dir():
        present = ", ".join(f"{folder}/" for folder in _subfolders(root)[:5]) or "no folders"
        raise MissingFile(f"{root} has no {name}/ folder; it holds {present}.")
    return root / name


def class_names(split: Path) -> list[str]:
    names = sorted({normal_name(name) for name in _subfolders(split)})
    if not names:
        raise BadInput(f"{split} has no class folders: put each class's images in a folder.")
    return names


class ClassFolders:
    """Labels index `classes`, whichever of them this split has."""

    def __init__(self, split: Path, classes: list[str], input_size: int | None) -> None:
        self.input_size = input_size
        labels = {name: label for label, name in enumerate(classes)}
        present = class_names(split)
        for name in present:
            if name not in labels:
                raise BadInput(f"{split / name} is a class that the training set does not have.")
        listing = list_images(split)
        depth = len(split.parts)
        loose = [path for path in listing.images if len(path.parts) == depth + 1]
        listing.notices.extend(passed_over(loose, "image", "outside the class folders"))
        # A resumed run deals its batches from this order, so it must stay as it is.
        paths = sorted(
            set(listing.images).difference(loose),
            key=lambda path: (path.parts[depth], str(path.parent), path.name),
        )
        self.samples = [(str(path), labels[normal_name(path.parts[depth])]) for path in paths]
        if not self.samples:
            raise BadInput(listing.explain(f"The class folders in {split} hold no images"))
        self.notices = listing.notices
        filled = {label for _, label in self.samples}
        if empty := [name for name in present if labels[name] not in filled]:
            more = f" and {len(empty) - 1} more" if len(empty) > 1 else ""
            self.notices.append(f"{split} has no image of the class {empty[0]}{more}")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        path, label = self.samples[index]
        return read_image(path, self.input_size), label
