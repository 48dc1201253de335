"""What all plots share: a style that reads without colour, scales with units, and SVG output."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from durabench.report.wording import clipped, printable

INK, DARK_GREY, GREY, LIGHT_GREY = "#1c2430", "#344054", "#667085", "#d0d5dd"
#: These are Okabe and Ito's eight colours, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY_BLUE, YELLOW, BLACK = "#e69f00", "#56b4e9", "#f0e442", "#000000"
#: Yellow is left out, because a thin yellow line is hard to see on white.
LINE_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, BLACK)

#: A plot is narrow, so that its text can still be read when a phone shrinks it.
_WIDTH_IN = 4.4
_MOST_LABEL_CHARACTERS, _MOST_TITLE_CHARACTERS = 38, 48
#: A log axis reaches this factor beyond the lowest and the highest value.
_LOG_MARGIN = 1.6
#: The ticks within each power of ten, for a log axis whose ends differ by at most each factor.
_LOG_TICKS_BY_SPAN = {6: (1, 2, 3, 5, 7), 30: (1, 2, 5), 400: (1, 3), math.inf: (1,)}

_STYLE: dict[Any, Any] = {
    # A user's label may hold two dollar signs, and must not be read as mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    # Text is written as text and not as outlines, so that the browser's fonts cover every script.
    "svg.fonttype": "none",
    "svg.hashsalt": "durabench",
    "font.size": 9,
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e4e7ec",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "hatch.linewidth": 0.6,
}


@dataclass(frozen=True)
class Plot:
    """A finished plot, as an SVG image."""

    title: str
    svg: str

    def _repr_svg_(self) -> str:
        """Jupyter calls this to show the plot."""
        return self.svg


@contextmanager
def styled() -> Iterator[None]:
    """Apply the report's style to the plots that are drawn within the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


def label(text: str, characters: int = _MOST_LABEL_CHARACTERS) -> str:
    """Make a user's text fit to draw."""
    return clipped(printable(text), characters)


def new_axes(title: str, height_in: float) -> Axes:
    figure = Figure(figsize=(_WIDTH_IN, height_in), layout="constrained")
    heading = label(title, _MOST_TITLE_CHARACTERS)
    figure.suptitle(heading, x=0.01, ha="left", fontsize=10, fontweight="bold")
    return figure.add_subplot()


def log_scale(axes: Axes, which: Literal["x", "y"], times_s: Sequence[float], name: str) -> None:
    """Make an axis a log scale of time. Its name holds the unit, so that the ticks stay short."""
    low_s, high_s = min(times_s) / _LOG_MARGIN, max(times_s) * _LOG_MARGIN
    unit, per_s = ("ms", 1000) if high_s < 1 else ("seconds", 1)
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low_s, high_s)})
    ticks = next(ticks for span, ticks in _LOG_TICKS_BY_SPAN.items() if high_s / low_s <= span)
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(f"{name} ({unit})")
    axis.set_major_locator(LogLocator(subs=ticks, numticks=6))
    axis.set_major_formatter(FuncFormatter(lambda time_s, _: f"{time_s * per_s:g}"))
    axis.set_minor_formatter(NullFormatter())


def as_plot(axes: Axes, title: str, legend: dict[str, Any], legend_columns: int = 3) -> Plot:
    """Add the legend, which maps names to what was drawn, and write the figure as SVG."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    if legend:
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=legend_columns
        )
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(title, text.getvalue())
