"""Axes that draw straight to SVG. A plotting library takes a quarter of a second for each shape's charts."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

INK, GREY, RULE, EDGE = "#1c2430", "#667085", "#e6e9ee", "#c3c9d4"
Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    low: float = 0
    high: float = 1
    is_log: bool = False

    def share(self, value: float) -> float:
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """A few round values."""
        if self.is_log and self.high > 5 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            digits = (1, 2, 5) if len(powers) < 6 else (1,)
            return [each for p in powers for digit in digits if self.low <= (each := digit * 10.0**p) <= self.high]
        least = (self.high - self.low) / 4
        step = next(each for digit in (1, 2, 5, 10) if (each := digit * 10 ** math.floor(math.log10(least))) >= least)
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Axes:
    """Places are in points, from the top left. What is drawn later lies on top."""

    def __init__(self, title: str, left: float, top: float, width: float, height: float) -> None:
        self.left, self.top, self.right, self.bottom = left, top, left + width, top + height
        self.x, self.y = Scale(), Scale()
        self._parts: list[str] = []
        self.text((left, top - 6), title, f"font-size: 9.5px; font-weight: bold; fill: {INK}")
        self._path(f"M{left} {top}V{self.bottom}H{self.right}", EDGE, 0.8)

    def __str__(self) -> str:
        return "".join(self._parts)

    def place(self, x: float, y: float) -> Point:
        across, up = self.x.share(x), self.y.share(y)
        return self.left + across * (self.right - self.left), self.bottom - up * (self.bottom - self.top)

    def x_axis(self, scale: Scale, labels: Mapping[float, str]) -> None:
        self.x = scale
        self.segments((((x, self.y.low), (x, self.y.high)) for x in labels), RULE, 0.8)
        for x, label in labels.items():
            self.text((self.place(x, self.y.low)[0], self.bottom + 11), label, "text-anchor: middle")

    def y_axis(self, scale: Scale, labels: Mapping[float, str], style: str = "") -> None:
        self.y = scale
        self.segments((((self.x.low, y), (self.x.high, y)) for y in labels), RULE, 0.8)
        for y, label in labels.items():
            self.text((self.left - 4, self.place(self.x.low, y)[1] + 2.5), label, f"text-anchor: end; {style}")

    def line(self, points: Iterable[Point], colour: str, width: float, style: str = "") -> None:
        self._path("M" + "L".join(map(self._at, points)), colour, width, style)

    def segments(self, ends: Iterable[tuple[Point, Point]], colour: str, width: float, style: str = "") -> None:
        self._path("".join(f"M{self._at(start)}L{self._at(end)}" for start, end in ends), colour, width, style)

    def dots(self, points: Iterable[Point], colour: str, size: float) -> None:
        self._path("".join(f"M{self._at(point)}h0" for point in points), colour, size, "stroke-linecap: round")

    def text(self, place: Point, text: str, style: str = "") -> None:
        self._parts.append(f'<text x="{place[0]:.1f}" y="{place[1]:.1f}" style="{style}">{html.escape(text)}</text>')

    def legend(self, top: float, keys: Sequence[tuple[str, str, float, str]]) -> None:
        """Each key is a label with its line's colour, width and style."""
        for number, (label, *line) in enumerate(keys):
            y = top + 11 * number
            self._path(f"M{self.left + 8} {y}h14", *line)  # type: ignore[arg-type]
            self.text((self.left + 27, y + 3), label, f"fill: {INK}")

    def say(self, text: str) -> None:
        self.text(((self.left + self.right) / 2, (self.top + self.bottom) / 2), text, "text-anchor: middle")

    def _at(self, point: Point) -> str:
        return "{:.1f} {:.1f}".format(*self.place(*point))

    def _path(self, steps: str, colour: str, width: float, style: str = "") -> None:
        if steps:
            stroke = f"fill: none; stroke: {colour}; stroke-width: {width:.3g}; {style}"
            self._parts.append(f'<path d="{steps}" style="{stroke}"/>')


def figure(width: int, height: int, panels: Iterable[Axes]) -> str:
    style = f"font-size: 8px; fill: {GREY}"
    return f'<svg viewBox="0 0 {width} {height}" role="img" style="{style}">{"".join(map(str, panels))}</svg>'
