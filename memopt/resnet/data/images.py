"""Image files of any colour mode and depth, as 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from .decoding import Decoded, decode, naming_failures

_WHITE_OF_12_BITS = 4095
_WHITE_OF_16_BITS = 65535
_UNKNOWN_WHITE = (
    "it uses at most 12 of its bits, and does not say which value is white: "
    "scale it to 8 or 16 bits"
)


def read_image(path: str | Path, input_size: int | None = None) -> Image.Image:
    """8-bit RGB, as a viewer shows it: upright, and on white where it is transparent."""
    return to_rgb(decode(path, input_size), path)


def to_rgb(decoded: Decoded, path: str | Path) -> Image.Image:
    with naming_failures(path):
        white = _white(decoded)

        def shrink(band: Image.Image, factor: int) -> Image.Image:
            if white is not None:
                band = _to_8_bits(band, white, decoded.stored)
            if band.has_transparency_data:
                paper = Image.new("RGBA", band.size, "white")
                band = Image.alpha_composite(paper, band.convert("RGBA"))
            band = band if band.mode == "RGB" else band.convert("RGB")
            return band.reduce(factor) if factor > 1 else band

        return decoded.upright(shrink)


def _white(decoded: Decoded) -> int | None:
    """The value that stands for white, or None if Pillow's own conversion is right.

    Cameras put 8 to 12 bits in a wider sample. That cannot be told from a nearly black picture, and
    a guess for each file would give one dataset several scales, so such a file is refused.
    """
    stored = decoded.stored
    if not stored.mode.startswith(("I", "F")):
        if decoded.truncated_to_8_bits and all(
            np.asarray(band).max() <= _WHITE_OF_12_BITS >> 8 for band in decoded.bands()
        ):
            raise ValueError(_UNKNOWN_WHITE)
        return None

    stated = 1 if stored.mode == "F" else _stated_white(stored)
    white = stated or _WHITE_OF_16_BITS
    fills_16_bits, widened_from_8_bits = False, True
    for values in map(np.asarray, decoded.bands()):
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values lie outside 0 to {white}")
        fills_16_bits |= values.max() > _WHITE_OF_12_BITS
        widened_from_8_bits = widened_from_8_bits and not (values % 257).any()
    if not (stated or fills_16_bits or widened_from_8_bits):
        raise ValueError(_UNKNOWN_WHITE)
    return white


def _tiff_tag(image: Image.Image, tag: int) -> int | None:
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value


def _stated_white(image: Image.Image) -> int | None:
    return _WHITE_OF_12_BITS if _tiff_tag(image, ExifTags.Base.BitsPerSample) == 12 else None


def _to_8_bits(band: Image.Image, white: int, stored: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns most 16-bit images white."""
    values = np.asarray(band, dtype=np.float32)
    levels = (values * (255 / white)).round().astype(np.uint8)
    if _tiff_tag(stored, ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white, as in X-rays
        levels = 255 - levels
    if "transparency" in stored.info:
        levels[values == stored.info["transparency"]] = 255
    return Image.fromarray(levels)
