"""Names and figures as people read them."""


def printable(name: object) -> str:
    """Spells out line breaks and control codes, which would forge lines or drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(name))


def cause(error: Exception) -> str:
    """A file's error is given as other commands give it, without Python's number and quotes."""
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def change(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}"
