"""How every figure looks, and how it becomes SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import takewhile
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from fedcohort_core.results.results import Estimate

# Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
ARM_COLOURS = dict(
    zip(("federated", "local", "pooled", "personalised", "left_out"), COLOURS, strict=False)
)
ARM_COLOURS["partner"] = ARM_COLOURS["personalised"]
GREY = "#777777"
WIDTH = 8.6
# The characters on one line of a label.
_LINE = 34
_CUT = "\N{HORIZONTAL ELLIPSIS}"
_STYLE: dict[Any, Any] = {
    # Text stays text, and a dollar sign in a name is not mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "svg.hashsalt": "fedcohort",
}


def as_svg[**P](draw: Callable[P, Figure | None]) -> Callable[P, str | None]:
    """Make a function that draws a figure use the house style, and return SVG text."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str | None:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            if (figure := draw(*args, **kwargs)) is None:
                return None
            text = io.StringIO()
            no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            figure.savefig(
                text, format="svg", bbox_inches="tight", pad_inches=0.15, metadata=no_metadata
            )
            return text.getvalue()

    return render


def short(name: str, most: int = _LINE) -> str:
    """Cut the middle out of a name that is longer than `most` characters."""
    name = "".join(character for character in name if character.isprintable())
    return name if len(name) <= most else f"{name[: most - 12]}{_CUT}{name[-10:]}"


def short_labels(names: Sequence[str], most: int = _LINE) -> list[str]:
    """Cut names to about `most` characters. Those that would look alike show where they differ."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(short(name, most), []).append(name)
    labels: list[str] = []
    for name in names:
        label = short(name, most)
        if len(fellows := alike[label]) > 1:
            common_prefix = takewhile(
                lambda letters: len(set(letters)) == 1, zip(*fellows, strict=False)
            )
            start = max(len(list(common_prefix)) - 4, 0)
            beginning = name[: most // 3]
            difference = name[start : start + most // 2]
            label = short(beginning + _CUT + difference + _CUT, most)
        labels.append(f"{label} ({len(labels) + 1})" if label in labels else label)
    return labels


def rows_figure(labels: Sequence[str], panels: int, pitch: float) -> tuple[Figure, list[Axes]]:
    """Make a figure whose panels share one row for each label, the first on top.

    pitch: the least height of a row, in inches.
    """
    lines = [textwrap.wrap(label, _LINE) or [""] for label in short_labels(labels, 56)]
    pitch = max(pitch, 0.16 * max(map(len, lines)))
    figure = Figure((WIDTH - 1.2, pitch * (len(labels) + 1)))
    spacing = {"wspace": 0.14, "left": 0.1, "right": 1, "top": 1, "bottom": 0}
    axes = list(figure.subplots(1, panels, squeeze=False, gridspec_kw=spacing)[0])
    for panel in axes:
        panel.set(ylim=(len(labels) - 0.4, -0.6), yticks=[])
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", nbins=4)
        for row in range(0, len(labels), 2):
            panel.axhspan(row - 0.5, row + 0.5, color="#f3f4f6", linewidth=0, zorder=0)
    axes[0].set_yticks(range(len(labels)), list(map("\n".join, lines)))
    axes[0].tick_params(axis="y", length=0)
    return figure, axes


def intervals(
    panel: Axes,
    values: Sequence[Estimate | None],
    colour: str,
    label: str,
    shift: float = 0,
) -> None:
    """Draw one row's mean and interval for each value that isn't None."""
    shown = [(row + shift, value) for row, value in enumerate(values) if value]
    rows = [row for row, _ in shown]
    lows = [value.low for _, value in shown]
    highs = [value.high for _, value in shown]
    means = [value.mean for _, value in shown]
    panel.hlines(rows, lows, highs, colour)
    panel.plot(means, rows, "s" if shift > 0 else "o", color=colour, markersize=4, label=label)


def shared_legend(figure: Figure, panels: list[Axes], below: float) -> None:
    """Give the panels one legend, `below` inches under them."""
    lines = {line.get_label(): line for panel in panels for line in panel.get_lines()}
    named = {str(label): line for label, line in lines.items() if not str(label).startswith("_")}
    place = 0.5, -below / figure.get_figheight()
    figure.legend(
        list(named.values()), list(named), loc="upper center", bbox_to_anchor=place, ncols=4
    )
