"""Make names that users bring safe to print."""

import re

# Control characters, line separators, marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text on one line, with control characters written out as Python would escape them."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
