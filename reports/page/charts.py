"""A shape's four charts, as one SVG element."""

import math
from collections.abc import Sequence

from gemmtune.kernels.core.table import Entry
from gemmtune.reports import history, wording
from gemmtune.reports.page.findings import Shape
from gemmtune.reports.page.svg import GREY, INK, Axes, Scale, figure

BLUE, ORANGE = "#1f66c1", "#d9730d"
DASHED, DOTTED = "stroke-dasharray: 4 2", "stroke-dasharray: 1 2"
# A KBatch up to their number has one colour on every chart. Larger ones take those that a chart leaves free.
KBATCH_COLOURS = (BLUE, ORANGE, "#12917a", "#c2407e", "#7c5cc4", "#45aee0", "#8a6d3b", INK, "#98a2b3")
MAX_LABEL = 36


def draw(shape: Shape) -> str:
    times, gains = Axes("Time, µs", 38, 22, 350, 176), Axes("Gain over the fallback", 38, 245, 350, 65)
    trend = Axes("Time / baseline by run, against the latest", 38, 357, 350, 65)
    choices = Axes("Chosen instance", 568, 22, 255, 400)
    # Past the last boundary, so that the row without an end shows.
    top = max(16, 2 * shape.entry.rows[-1].m_min, *(1.2 * at.measured_m for at in history.timings(shape.entry)))
    base = 4 if top < 1 << 17 else 16
    ticks = [base**power for power in range(int(math.log(top, base)) + 1)]
    for axes in (times, gains, choices):
        axes.x_axis(Scale(0.9, top, is_log=True), {m: "M=1" if m == 1 else str(m) for m in ticks})
    _times(times, shape)
    _gains(gains, shape)
    _trend(trend, shape)
    _choices(choices, shape.entry)
    return figure(835, 446, (times, gains, trend, choices))


def _times(axes: Axes, shape: Shape) -> None:
    chosen = sorted((at.measured_m, at.time_us) for at in history.timings(shape.entry) if at.measured_m > 0)
    if not chosen:
        axes.say("No row was measured")
        return
    fallback = sorted((at.measured_m, at.fallback_us) for at in history.against_fallback(shape.entry))
    roof = []
    if shape.roofline:
        # With no memory roof, the line would fall towards nothing at small M.
        first = 1 if shape.roofline.bytes_per_us else chosen[0][0]
        grid = sorted({round(first * (axes.x.high / first) ** (step / 96)) for step in range(97)})
        roof = [(m, shape.roofline.time_us(m)) for m in grid]
    times = [us for _, us in (*chosen, *fallback, *roof)]
    # A narrower axis would make a few percent look like a gulf.
    scale = Scale(min(times) / 1.15, max(max(times) * 1.15, 2 * min(times)), is_log=True)
    axes.y_axis(scale, {us: f"{us:g}" for us in scale.ticks()})
    curves = (
        ("chosen", chosen, BLUE, 1.4, ""),
        ("fallback", fallback, ORANGE, 1, ""),
        ("roofline", roof, GREY, 1, DASHED),
    )
    for _, points, colour, width, style in reversed(curves):
        if points:
            axes.line(points, colour, width, style)
            axes.dots(() if style else points, colour, 2.6 * width)
    axes.legend(
        axes.top + 10, [(name, colour, width, style) for name, points, colour, width, style in curves if points]
    )


def _gains(axes: Axes, shape: Shape) -> None:
    if not shape.gains:
        axes.say("The fallback was not measured" if history.timings(shape.entry) else "No row was measured")
        return
    points = list(zip((at.measured_m for at in history.against_fallback(shape.entry)), shape.gains, strict=True))
    _ratio_axis(axes, shape.gains)
    axes.segments((((m, 1), (m, gain)) for m, gain in points), BLUE, 1.2)
    axes.dots(points, BLUE, 3.6)


def _trend(axes: Axes, shape: Shape) -> None:
    acceptances = shape.acceptances
    drifts = {x: found for x, each in enumerate(acceptances) if (found := history.drift(each.entry, shape.entry))}
    if len(drifts) < 2:
        lack = "No earlier run measured the same M" if drifts else "No baseline was measured"
        axes.say(lack if acceptances[1:] else "One run so far")
        return
    ticks = range(len(acceptances) - 1, -1, -math.ceil(len(acceptances) / 5))
    one_a_day = len({acceptances[x].at.date() for x in ticks}) == len(ticks)
    dates: dict[float, str] = {x: acceptances[x].at.strftime("%Y-%m-%d" if one_a_day else "%m-%d %H:%M") for x in ticks}
    axes.x_axis(Scale(-0.5, len(acceptances) - 0.5), dates)
    _ratio_axis(axes, [end for each in drifts.values() for end in (each.low, each.high)])
    upgrades = [
        x - 0.5
        for x in range(1, len(acceptances))
        if acceptances[x].entry.environment != acceptances[x - 1].entry.environment
    ]
    axes.segments((((x, axes.y.low), (x, axes.y.high)) for x in upgrades), ORANGE, 1, DOTTED)
    spreads = (((x, each.low), (x, each.high)) for x, each in drifts.items())
    axes.segments(spreads, BLUE, min(7, 220 / len(acceptances)), "opacity: 0.22")
    axes.line(means := [(x, each.mean) for x, each in drifts.items()], BLUE, 1.4)
    axes.dots(means, BLUE, 3.6)


def _choices(axes: Axes, entry: Entry) -> None:
    lanes = {name: lane for lane, name in enumerate(dict.fromkeys(row.config.instance for row in entry.rows))}
    height = max(len(lanes), 12)
    size = min(7.5, 340 / height)  # so that the labels never touch
    labels: dict[float, str] = {lane: _label(name) for name, lane in lanes.items()}
    axes.y_axis(Scale(height - 0.4, -0.6), labels, f"font-size: {size:.2g}px; fill: {INK}")
    colours = _kbatch_colours(sorted({row.config.kbatch for row in entry.rows}))
    for row in entry.rows:
        lane, end = lanes[row.config.instance], axes.x.high if row.m_max is None else row.m_max + 1
        axes.line(
            [(row.m_min, lane), (end, lane)], colours[row.config.kbatch], size, "" if row.timing else "opacity: 0.3"
        )
    top = axes.bottom - 11 * len(colours)
    axes.text((axes.left + 8, top - 8), "KBatch", f"fill: {INK}")
    axes.legend(top, [(str(kbatch), colour, 6, "") for kbatch, colour in colours.items()])


def _kbatch_colours(kbatches: Sequence[int]) -> dict[int, str]:
    fixed = dict(enumerate(KBATCH_COLOURS, 1))
    free = [colour for kbatch, colour in fixed.items() if kbatch not in kbatches]
    return {kbatch: fixed.get(kbatch) or (free.pop() if free else KBATCH_COLOURS[-1]) for kbatch in kbatches}


def _label(instance: str) -> str:
    name = wording.printable(instance)
    return name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL - 1]}…"


def _ratio_axis(axes: Axes, ratios: Sequence[float]) -> None:
    """At least 2% high, so that noise looks like noise."""
    low, high = min(*ratios, 1), max(*ratios, 1.02)
    low, high = low - (high - low) * 0.12, high + (high - low) * 0.12
    percents = Scale(100 * (low - 1), 100 * (high - 1)).ticks()
    axes.y_axis(Scale(low, high), {1 + each / 100: f"{each:+g}%" if each else "0" for each in percents})
    axes.line([(axes.x.low, 1), (axes.x.high, 1)], GREY, 0.7)
