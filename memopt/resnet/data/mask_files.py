"""Mask files: a label for each pixel, which must be exactly what was drawn."""

import math
import struct
from pathlib import Path

import numpy as np
from PIL import Image

from ...errors import BadInput
from .decoding import Decoded

# The last two have lossless modes, but a file does not say that it was written in one.
_LOSSY_FORMATS = ("JPEG", "MPO", "JPEG2000", "AVIF")
_LOSSY_TIFF = ("jpeg", "tiff_jpeg", "webp")


def to_labels(decoded: Decoded, path: Path) -> np.ndarray:
    """The palette indices, or the grey levels."""
    if _is_lossy(decoded.stored, path):
        raise BadInput(
            f"{path} is in a lossy format ({decoded.stored.format}), which alters labels: "
            "export the masks again, as PNG."
        )

    def shrink(band: Image.Image, factor: int) -> Image.Image:
        values = np.asarray(band)
        if values.ndim == 3:
            if values.shape[2] >= 3 and (values[..., :3] != values[..., :1]).any():
                raise BadInput(f"{path} is in colour: save masks as palette or greyscale images.")
            values = values[..., 0]
        if band.mode == "F" and not ((values == values.round()) & (abs(values) < 2**31)).all():
            raise BadInput(f"{path} has values that are not labels: use 0, 1, 2 and so on.")
        labels = Image.fromarray(values.astype(np.uint8 if values.itemsize == 1 else np.int32))
        width, height = (math.ceil(side / factor) for side in band.size)
        return labels.resize((width, height), Image.Resampling.NEAREST)

    return np.array(decoded.upright(shrink))


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return not _is_lossless_webp(path)
    return image.format in _LOSSY_FORMATS or image.info.get("compression") in _LOSSY_TIFF


def _is_lossless_webp(path: Path) -> bool:
    """Pillow does not tell. The file is a list of chunks, and lossless pixels are in VP8L."""
    with path.open("rb") as file:
        file.seek(12)
        while len(header := file.read(8)) == 8:
            kind, length = struct.unpack("<4sI", header)
            if kind == b"VP8L":
                return True
            file.seek(length + length % 2, 1)
    return False


def count_blurred(labels: np.ndarray) -> int:
    """How many labels fill no 3x3 square, as the shades along a smoothed edge do not."""
    flat = (labels[:, :-2] == labels[:, 1:-1]) & (labels[:, 1:-1] == labels[:, 2:])
    middle = labels[:, 1:-1]
    solid = flat[:-2] & flat[1:-1] & flat[2:]
    solid &= (middle[:-2] == middle[1:-1]) & (middle[1:-1] == middle[2:])
    return len(np.unique(labels)) - len(np.unique(middle[1:-1][solid]))
