"""Byte counts, percentages and shapes, read from and written for people."""

import math
import numbers
import re
from typing import Any

_FEWEST_BARE_BYTES = 1024  # below this, a number without a unit surely means something else
_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?"

_PRINTED = (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1))  # with their decimals

_UNITS = {"b": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS[f"{_letter}b"] = 1000**_power
    # A bare letter is binary, as it is to Docker and Slurm, and on a graphics card's box.
    _UNITS |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power)


def is_unit(word: str) -> bool:
    return word.lower() in (*_UNITS, "%")


def parse_quantity(text: str) -> tuple[float, str]:
    """The number and the lower-case unit in "6 GB", "50%" or "0.5"; NaN if there is no number."""
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z%]*)", text.strip().lower())
    return (float(match[1].replace("_", "")), match[2]) if match else (math.nan, "")


def parse_bytes(size: object) -> int | None:
    """The bytes in "6GiB", "6 GB", "8G" or 6e9; None if that is no size, or beyond 64 bits."""
    number, unit = parse_quantity(size) if isinstance(size, str) else (size, "")
    if not isinstance(number, numbers.Real) or (unit and unit not in _UNITS):
        return None
    nbytes: Any = number * _UNITS.get(unit, 1)
    return int(nbytes) if (0 if unit else _FEWEST_BARE_BYTES) <= nbytes < 2**64 else None


def parse_percent(text: object) -> float | None:
    """The fraction in "50%"; None if that is no percentage in (0, 100]."""
    number, unit = parse_quantity(text) if isinstance(text, str) else (0, "")
    return number / 100 if unit == "%" and 0 < number <= 100 else None


def parse_shape(text: str) -> tuple[int, ...] | None:
    """The two or more sizes in "8,3,32", "8x3x32", "8 3 32", "(8, 3, 32)" or a printed Size."""
    bare = text.strip().lower().removeprefix("torch.size").strip("()[], ")
    sizes = re.split(r"\s*[,x*\N{MULTIPLICATION SIGN}]\s*|\s+", bare)
    return tuple(map(int, sizes)) if len(sizes) > 1 and all(map(str.isdecimal, sizes)) else None


def format_bytes(nbytes: float) -> str:
    """Rounded to the nearest. For a size that the reader may pass back, use `format_needed`."""
    for unit, size, decimals in _PRINTED:
        if abs(nbytes) >= size:
            return f"{nbytes / size:.{decimals}f} {unit}"
    return f"{nbytes:.0f} B"


def format_needed(nbytes: int) -> str:
    """Rounded up, so that the text is enough as a budget or a cap."""
    for unit, size, decimals in _PRINTED:
        if nbytes >= size:
            digits = -(-nbytes * 10**decimals // size)
            return f"{digits / 10**decimals:.{decimals}f} {unit}"
    return f"{nbytes} B"
