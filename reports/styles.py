"""Plain text and Markdown."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.problem import Config, Device, Key
from gemmtune.reports import wording

Cells = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Style:
    name: Callable[[object], str]  # makes text from a user's file inert
    heading: str
    table: Callable[[Cells], str]

    def config(self, config: Config) -> str:
        return f"{self.name(config.instance)} KBatch {config.kbatch}"

    def place(self, key: Key, device: Device) -> str:
        return f"{self.name(key)} on {self.name(device.name)}"


def _columns(lines: Cells) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines)


def _markdown_table(lines: Cells) -> str:
    # A bar ends a cell even inside a code span.
    head, *body = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *body))


def _code_span(name: object) -> str:
    """Unlike backslashes, a code span also keeps links, mentions and emoji from being found in the name."""
    text = wording.printable(name) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


STYLES: Mapping[str, Style] = {
    "text": Style(wording.printable, "", _columns),
    "markdown": Style(_code_span, "### ", _markdown_table),
}
