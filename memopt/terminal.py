"""Make names that users bring safe to print."""


def printable(text: object) -> str:
    """The text on one line, with control characters written out as Python would escape them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
