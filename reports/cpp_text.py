"""Generates C++ in which users' text stays text."""

import re
from collections.abc import Mapping

# Besides quotes and backslashes, this takes in the question marks of trigraphs.
_UNSAFE_BYTE = re.compile(rb'[^ -~]|["\\?]')


class Code(str):
    """Our own C++, which a template prints as it is."""


def render(template: str, values: Mapping[str, object]) -> str:
    import jinja2  # Slow to import, and queries do not need it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gemmtune.reports"),
        finalize=lambda value: value if isinstance(value, Code) else escaped(str(value).encode()),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(template).render(values)


def escaped(text: bytes) -> str:
    """Safe in a string and in a line comment. An octal escape ends after three digits, as a hex one does not."""
    return _UNSAFE_BYTE.sub(lambda byte: b"\\%03o" % ord(byte[0]), text).decode()
