"""What all plots share: a style that reads without colour, scales with units, and SVG output."""

import io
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

#: Narrow enough to read when a phone shrinks it.
WIDTH_IN = 4.4
INK, GREY = "#1c2430", "#667085"
#: Okabe and Ito's colours. Each use pairs one with a shape or a hatch, which tells the same.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_STYLE: dict[Any, Any] = {
    # A label with two dollar signs is not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    # Text stays text, so the browser's fonts cover every script.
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
    title: str
    svg: str

    def _repr_svg_(self) -> str:
        """A notebook shows the picture."""
        return self.svg


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


def label(text: str, characters: int = 38) -> str:
    return clipped(printable(text), characters)


def new_axes(title: str, height_in: float) -> Axes:
    figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
    figure.suptitle(label(title, 48), x=0.01, ha="left", fontsize=10, fontweight="bold")
    return figure.add_subplot()


def log_scale(axes: Axes, which: Literal["x", "y"], times_s: Sequence[float], name: str) -> None:
    """Bare numbers, with the unit in the axis's name, fit side by side on a narrow plot."""
    low_s, high_s = min(times_s) / 1.6, max(times_s) * 1.6
    unit, per_s = ("ms", 1000) if high_s < 1 else ("seconds", 1)
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low_s, high_s)})
    span = high_s / low_s
    steps = (
        (1, 2, 3, 5, 7) if span < 6 else (1, 2, 5) if span < 30 else (1, 3) if span < 400 else (1,)
    )
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(f"{name} ({unit})")
    axis.set_major_locator(LogLocator(subs=steps, numticks=6))
    axis.set_major_formatter(FuncFormatter(lambda time_s, _: f"{time_s * per_s:g}"))
    axis.set_minor_formatter(NullFormatter())


def finished(axes: Axes, title: str, legend: dict[str, Any], columns: int = 3) -> Plot:
    figure = axes.figure
    assert isinstance(figure, Figure)
    if legend:
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=columns
        )
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(title, text.getvalue())
