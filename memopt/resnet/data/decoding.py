"""Decoding image files, in no more memory than their stored pixels and the job need."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 250_000_000  # phones take 200 million
MAX_SIDE = 100_000
_ORDINARY_PIXELS = 25_000_000  # up to here an image is kept at its full size
_BAND_PIXELS = 2_000_000
_DETAIL = 4  # a training crop enlarges as little as 0.28 of a side to the network's input


class UnreadableImage(Exception):
    """The message names the file and the reason."""


@dataclass(frozen=True)
class Decoded:
    stored: Image.Image  # in the file's own mode and orientation
    full_size: tuple[int, int]  # when upright
    orientation: int  # as EXIF numbers it
    factor: int  # how many times each side is still to shrink
    truncated_to_8_bits: bool  # Pillow keeps only the high byte of 16-bit colour

    def bands(self) -> Iterator[Image.Image]:
        """The stored image from top to bottom, in pieces that are cheap to copy."""
        width, height = self.stored.size
        rows = self.factor * max(1, _BAND_PIXELS // (width * self.factor))
        for top in range(0, height, rows):
            yield self.stored.crop((0, top, width, min(top + rows, height)))

    def upright(self, shrink: Callable[[Image.Image, int], Image.Image]) -> Image.Image:
        """Join what `shrink(band, factor)` makes of each band, and turn that upright."""
        width, height = (math.ceil(side / self.factor) for side in self.stored.size)
        parts = (shrink(band, self.factor) for band in self.bands())
        image = next(parts)
        if (top := image.height) < height:
            image = image.crop((0, 0, width, height))
            for part in parts:
                image.paste(part, (0, top))
                top += part.height
        image.info.clear()  # Pillow would write every other tag back, and fail on an odd one
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image


def decode(path: str | Path, input_size: int | None) -> Decoded:
    """The file's pixels. A very large image is set to shrink, as far as `input_size` allows."""
    with naming_failures(path), _pixel_limit(), Image.open(path) as stored:
        width, height = stored.size
        if max(width, height) > MAX_SIDE:
            raise Image.DecompressionBombError
        truncated = any(re.search(r"[A-Z]{2};16[BLN]", str(tile[3])) for tile in stored.tile)
        factor = _factor(width, height, input_size)
        if factor > 1 and stored.draft(None, (width // factor, height // factor)):
            factor //= round(width / stored.width)  # JPEG's decoder has done that much
        stored.load()
        orientation = _orientation(stored)
    full_size = (height, width) if orientation >= 5 else (width, height)
    return Decoded(stored, full_size, orientation, factor, truncated)


@contextmanager
def naming_failures(path: str | Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: not an image that Pillow can read") from error
    except Image.DecompressionBombError as error:
        limit = f"{MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side"
        raise UnreadableImage(f"{path}: it is over the limit of {limit}") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        raise UnreadableImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def _pixel_limit() -> Iterator[None]:
    """Have Pillow refuse a larger image before it decodes. It allows twice its setting."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def _factor(width: int, height: int, input_size: int | None) -> int:
    """How many times to shrink each side: a power of two, as JPEG's decoder offers."""
    if input_size is None or width * height <= _ORDINARY_PIXELS:
        return 1
    spare = min(width, height) // (_DETAIL * input_size)
    return 1 << max(0, spare.bit_length() - 1)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo with broken metadata as it is stored
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(orientation)
    return 1
