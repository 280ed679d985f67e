"""Names and figures as people read them."""


def printable(name: object) -> str:
    """Spells out line breaks and control codes, which would forge lines or drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(name))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def change(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}"
