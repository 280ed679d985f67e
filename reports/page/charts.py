"""A shape's four charts, as one SVG element."""

import io
import math
import re
import warnings
from collections.abc import Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from gemmtune.kernels.core.table import Entry
from gemmtune.reports import history, wording
from gemmtune.reports.page.findings import Shape

BLUE, ORANGE, INK, GREY, RULE = "#1f66c1", "#d9730d", "#1c2430", "#667085", "#e6e9ee"
# A KBatch up to their number has one colour on every chart. Larger ones take those that a chart leaves free.
KBATCH_COLOURS = (BLUE, ORANGE, "#12917a", "#c2407e", "#7c5cc4", "#45aee0", "#8a6d3b", INK, "#98a2b3")
MAX_LABEL = 36
STYLE = {
    "svg.fonttype": "none",  # Text stays text: small, and found by a search.
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8,
    "text.color": INK,
    "axes.edgecolor": "#c3c9d4",
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.pad": 1,
    "ytick.major.pad": 1,
    "lines.linewidth": 1.4,
    "lines.markersize": 2.6,
    "legend.frameon": False,
}


def draw(shape: Shape, name: str) -> str:
    """`name` keeps the element's ids apart from those of the page's other charts."""
    # Starting from the defaults keeps a user's matplotlibrc out of the bytes.
    with matplotlib.style.context(["default", STYLE, {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        # Fixed places, since a layout engine would double the time.
        figure = Figure(figsize=(11.6, 6.2))
        ms = _m_limits(shape.entry)
        _times(_panel(figure, "Time, µs", (0.045, 0.555, 0.42, 0.395), ms), shape, ms)
        _gains(_panel(figure, "Gain over the fallback", (0.045, 0.305, 0.42, 0.145), ms), shape)
        _trend(_panel(figure, "Time / baseline by night, against the latest", (0.045, 0.055, 0.42, 0.145)), shape)
        _choices(_panel(figure, "Chosen instance", (0.68, 0.055, 0.315, 0.895), ms), shape.entry, ms)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    element = "<svg" + svg.getvalue().partition("<svg")[2]
    return re.sub(r"\s*\n\s*", " ", re.sub(r'<g id="[^"]*"', "<g", element))  # Every figure numbers its groups alike.


def _m_limits(entry: Entry) -> tuple[int, int]:
    """Past the last boundary, so that the row without an end shows."""
    return 1, max(16, 2 * entry.rows[-1].m_min, *(math.ceil(1.2 * at.measured_m) for at in history.timings(entry)))


def _panel(
    figure: Figure, title: str, place: tuple[float, float, float, float], ms: tuple[int, int] | None = None
) -> Axes:
    axes = figure.add_axes(place)
    axes.set_title(title, loc="left", y=1, fontsize=9.5, fontweight="bold")
    if ms:
        axes.set_xscale("log")
        ticks = [4**power for power in range(int(math.log(ms[1], 4)) + 1)]
        axes.set_xticks(ticks, ["M=1", *map(str, ticks[1:])])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(0.9, ms[1])
    return axes


def _times(axes: Axes, shape: Shape, limits: tuple[int, int]) -> None:
    timings = history.timings(shape.entry)
    if not timings:
        _say(axes, "No row was measured")
        return
    ms = [at.measured_m for at in timings]
    axes.set_yscale("log")
    axes.plot(ms, [at.time_us for at in timings], "o-", color=BLUE, label="chosen", zorder=4)
    if fallback := {at.measured_m: at.fallback_us for at in history.against_fallback(shape.entry)}:
        axes.plot(list(fallback), list(fallback.values()), "o-", color=ORANGE, lw=1, ms=1.8, label="fallback", zorder=3)
    if roof := shape.roofline:
        # With no memory roof, the line would fall towards nothing at small M.
        first = limits[0] if roof.bytes_per_us else ms[0]
        grid = sorted({round(first * (limits[1] / first) ** (step / 96)) for step in range(97)})
        axes.plot(grid, [roof.time_us(m) for m in grid], "--", color=GREY, lw=1, label="roofline")
    low, high = axes.get_ylim()
    axes.set_ylim(low, max(high, 2 * low))  # A narrower axis would make a few percent look like a gulf.
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda us, _: f"{us:g}"))
    axes.legend(loc="upper left")


def _gains(axes: Axes, shape: Shape) -> None:
    if not (gains := shape.gains):
        _say(axes, "The fallback was not measured" if history.timings(shape.entry) else "No row was measured")
        return
    ms = [at.measured_m for at in history.against_fallback(shape.entry)]
    axes.vlines(ms, 1, gains, color=BLUE, lw=1.2)
    axes.plot(ms, gains, "o", color=BLUE)
    _ratio_axis(axes, gains)


def _trend(axes: Axes, shape: Shape) -> None:
    nights = shape.nights
    drifts = {x: found for x, night in enumerate(nights) if (found := history.drift(night.entry, shape.entry))}
    if len(drifts) < 2:
        axes.set_xticks([])
        lack = "No earlier night measured the same M" if drifts else "No baseline was measured"
        _say(axes, lack if nights[1:] else "One night so far")
        return
    lows, highs = [each.low for each in drifts.values()], [each.high for each in drifts.values()]
    axes.vlines(list(drifts), lows, highs, color=BLUE, alpha=0.22, lw=min(7, 220 / len(nights)))
    axes.plot(list(drifts), [each.mean for each in drifts.values()], "o-", color=BLUE)
    for x in range(1, len(nights)):
        if nights[x].entry.environment != nights[x - 1].entry.environment:
            axes.axvline(x - 0.5, color=ORANGE, lw=1, ls=":")
    ticks = range(len(nights) - 1, -1, -math.ceil(len(nights) / 5))
    one_a_day = len({nights[x].at.date() for x in ticks}) == len(ticks)
    axes.set_xticks(ticks, [nights[x].at.strftime("%Y-%m-%d" if one_a_day else "%m-%d %H:%M") for x in ticks])
    axes.set_xlim(-0.5, len(nights) - 0.5)
    _ratio_axis(axes, lows + highs)


def _choices(axes: Axes, entry: Entry, limits: tuple[int, int]) -> None:
    lanes = {name: lane for lane, name in enumerate(dict.fromkeys(row.config.instance for row in entry.rows))}
    height = max(len(lanes), 12)
    size = min(7.5, 340 / height)  # in points, so that the labels never touch
    legend = []
    for kbatch, colour in _kbatch_colours(sorted({row.config.kbatch for row in entry.rows})).items():
        legend.append(Line2D([], [], color=colour, lw=6, solid_capstyle="butt", label=str(kbatch)))
        for measured in (True, False):
            if rows := [row for row in entry.rows if (row.config.kbatch, bool(row.timing)) == (kbatch, measured)]:
                ys = [lanes[row.config.instance] for row in rows]
                ends = [limits[1] if row.m_max is None else row.m_max + 1 for row in rows]
                axes.hlines(ys, [row.m_min for row in rows], ends, colour, lw=size, alpha=1 if measured else 0.3)
    # Plain lines and text, since as many ticks would take several times as long.
    axes.set_yticks([])
    axes.hlines(list(lanes.values()), *axes.get_xlim(), RULE, lw=0.6, zorder=0)
    beside = axes.get_yaxis_transform()
    for name, lane in lanes.items():
        axes.text(-0.015, lane, _label(name), transform=beside, size=size, ha="right", va="center_baseline")
    axes.set_ylim(height - 0.4, -0.6)
    axes.legend(handles=legend, title="KBatch", loc="lower left", handlelength=1.2, frameon=True, edgecolor=RULE)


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
    axes.set_ylim(low - (high - low) * 0.12, high + (high - low) * 0.12)
    axes.axhline(1, color=GREY, lw=0.7, zorder=1)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda ratio, _: f"{round(100 * (ratio - 1), 1):+zg}%".replace("+0%", "0"))
    )


def _say(axes: Axes, text: str) -> None:
    axes.set_yticks([])
    axes.grid(False)
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GREY)
