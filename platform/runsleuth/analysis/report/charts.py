"""Draws each kind of chart from one tidy table, which is also what goes into the chart's CSV."""

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, PercentFormatter

Drawing = Callable[[Axes, pd.DataFrame], None]

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555", "#B8A800")
LINE_STYLES = ("-", "--", ":")  # the next is taken when the colours run out
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is a dollar
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
# These three are in inches.
WIDTH = 5.6
HEIGHT = 3.2
LEGEND_LINE = 0.19
LEGEND_CHARACTERS = 64  # that fit across a chart
LEGEND_HANDLE_CHARACTERS = 6  # the room that an entry takes beside its text
LABEL_CHARACTERS = 30  # that fit along the y axis
MOST_CATEGORIES = 6  # a swept number with more values than this is drawn to scale
HEAT_MAP_COLUMNS = 80
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


@dataclass(frozen=True)
class Chart:
    """Holds one chart's words and numbers, and the function that draws them."""

    name: str  # of its files, and of its element on the page
    title: str
    caption: str
    table: pd.DataFrame
    draw: Drawing

    def svg(self) -> str:
        """Return the chart as an `<svg>` element. The same chart always gives the same text."""
        with matplotlib.rc_context(STYLE | {"svg.hashsalt": self.name}):
            figure = Figure((WIDTH, HEIGHT), layout="constrained")
            self.draw(figure.subplots(), self.table)
            buffer = io.StringIO()
            no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            FigureCanvasSVG(figure).print_svg(buffer, metadata=no_metadata)  # `savefig` would draw it twice.
        document = buffer.getvalue()
        return document[document.index("<svg") :]

    def csv(self) -> str:
        """Return the table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        return self.table.astype(object).map(_escape_formula).rename(columns=_escape_formula).to_csv(index=False)


def _short(text: object, width: int = 70) -> str:
    """Return the text as a label of at most two lines, each of `width` printable characters or fewer."""
    printable = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return "\n".join(textwrap.wrap(printable, width, max_lines=2, placeholder="...")) or printable


def _grow(axes: Axes, inches: float) -> Figure:
    """Add to the height of the axes' figure, and return the figure."""
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.set_figheight(figure.get_figheight() + inches)
    return figure


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[object]) -> None:
    """Put a legend below the axes, in as many columns as fit, and make the figure taller to hold it."""
    texts = [_short(label) for label in labels]
    entry_width = max(map(len, texts)) + LEGEND_HANDLE_CHARACTERS
    columns = int(np.clip(LEGEND_CHARACTERS // entry_width, 1, 4))
    lines = sum(text.count("\n") + 1 for text in texts)
    figure = _grow(axes, LEGEND_LINE * np.ceil(lines / columns))
    figure.legend(handles, texts, loc="outside lower left", ncols=columns)


def _label_log_scale(axes: Axes) -> None:
    """Label a logarithmic y axis with plain numbers, and at 2 and 5 too if it spans few powers of ten."""
    bottom, top = axes.get_ylim()
    if top < 300 * bottom:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def _label_rates(axis: Axis, label: str) -> None:
    """Show a success rate as a percentage, over its whole range."""
    if label.endswith("success_rate"):
        axis.set_major_formatter(PercentFormatter(1))
        axis.axes.set(**{f"{axis.axis_name}lim": (-0.03, 1.03)})  # type: ignore[attr-defined]


def curves(label: str, *, log: bool = False, share: bool = False) -> Drawing:
    """Return a drawing of a line and a band for each series, over env steps.

    Its table has `series`, `env_steps`, `iqm`, `low` and `high`. A row with a value in `promoted_to` gets a mark.
    `log` asks for a logarithmic y axis, and `share` for percentages.
    """

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        handles = []
        for index, (_, rows) in enumerate(table.groupby("series", sort=False)):
            colour = COLOURS[index % len(COLOURS)]
            dashes = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]
            marker = "o" if len(rows) == 1 else None
            handles += axes.plot(rows["env_steps"], rows["iqm"], dashes, color=colour, marker=marker, linewidth=1.5)
            axes.fill_between(rows["env_steps"], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
            if "promoted_to" in rows:
                marks = rows[rows["promoted_to"].notna()]
                axes.plot(marks["env_steps"], marks["iqm"], "^", color=colour, markeredgecolor="white", markersize=8)
        is_log = log and (table["iqm"] > 0).any()
        axes.set(xlabel="env steps", ylabel=_short(label, LABEL_CHARACTERS), yscale="log" if is_log else "linear")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if is_log:
            _label_log_scale(axes)
        _label_rates(axes.yaxis, label)
        if share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, handles, list(table["series"].unique()))

    return draw


def profiles(label: str) -> Drawing:
    """Return a drawing of the share of seeds that reach each score, with a band for each series.

    Its table has `series`, `threshold`, `share`, `low` and `high`.
    """

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        handles = []
        for colour, (_, rows) in zip(COLOURS, table.groupby("series", sort=False), strict=False):
            handles += axes.step(rows["threshold"], rows["share"], where="post", color=colour, linewidth=1.5)
            axes.fill_between(
                rows["threshold"], rows["low"], rows["high"], step="post", color=colour, alpha=0.15, linewidth=0
            )
        axes.set(xlabel=label, ylabel="seeds that reach it", ylim=(-0.02, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, handles, list(table["series"].unique()))

    return draw


def dots(label: str, *, from_zero: bool = False) -> Drawing:
    """Return a drawing of a dot and an interval for each setting. Its table has `setting`, `iqm`, `low` and `high`."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        places = np.arange(len(table))
        height = 0.36 * len(table) + 0.8  # inches for each row, and for the x axis
        _grow(axes, height - HEIGHT)
        axes.hlines(places, table["low"], table["high"], color=COLOURS[0], linewidth=2)
        axes.plot(table["iqm"], places, "o", color=COLOURS[0])
        axes.set_yticks(places, [_short(setting, 30) for setting in table["setting"]], fontsize=9)
        axes.set(xlabel=_short(label), ylim=(len(table) - 0.5, -0.5))
        _label_rates(axes.xaxis, label)
        if from_zero:
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])

    return draw


def score_against_key(key: str, label: str) -> Drawing:
    """Return a drawing of the score against the values of one swept key.

    Its table has each trial's `value` and `score`, and the `iqm`, `low` and `high` of all trials with that value.
    """

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        places = table["value"]
        values = places.drop_duplicates()
        are_numbers = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
        if not are_numbers or len(values) <= MOST_CATEGORIES:
            category_numbers, _ = pd.factorize(table["value"], use_na_sentinel=False)
            places = pd.Series(category_numbers, table.index)
            label_width = 60 // len(values) + 4
            axes.set_xticks(range(len(values)), [_short(value, label_width) for value in values])
            axes.set_xlim(-0.5, len(values) - 0.5)
        elif values.min() > 0 and values.max() > 20 * values.min():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.plot(places, table["score"], ".", color="#999999")
        axes.vlines(places, table["low"], table["high"], color=COLOURS[0], linewidth=2)
        axes.plot(places, table["iqm"], "_", color=COLOURS[0], markersize=16, markeredgewidth=2)
        axes.set(xlabel=_short(key), ylabel=_short(label, LABEL_CHARACTERS))
        _label_rates(axes.yaxis, label)

    return draw


def heat_map(label: str, *, share: bool = False) -> Drawing:
    """Return a drawing of a row of colours for each series, over env steps. Its table is that of `curves`."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        steps = np.linspace(0, table["env_steps"].max(), HEAT_MAP_COLUMNS)
        by_series = dict(list(table.groupby("series", sort=False)))
        grid = [np.interp(steps, rows["env_steps"], rows["iqm"], left=np.nan) for rows in by_series.values()]
        figure = _grow(axes, max(0.15 * len(grid) + 0.8 - HEIGHT, 0))
        image = axes.imshow(grid, aspect="auto", interpolation="none", extent=(0, steps[-1], len(grid) - 0.5, -0.5))
        figure.colorbar(image, label=_short(label), format=PercentFormatter(1) if share else None)
        axes.set_yticks(range(len(grid)), [_short(name, 200)[:LABEL_CHARACTERS] for name in by_series], fontsize=8)
        axes.set(xlabel="env steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(False)

    return draw


def confusion(axes: Axes, table: pd.DataFrame) -> None:
    """Draw a confusion matrix from a table of `cause`, `diagnosis` and `share`."""
    grid = table.pivot(index="cause", columns="diagnosis", values="share")
    grid = grid.reindex(index=table["cause"].unique(), columns=table["diagnosis"].unique())
    _grow(axes, 1.6)
    axes.pcolormesh(grid.to_numpy(), cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(grid.to_numpy()):
        if share >= 0.005:  # anything less would be printed as 0
            colour = "white" if share > 0.5 else "black"
            axes.text(column + 0.5, row + 0.5, f"{100 * share:.0f}", ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(np.arange(grid.shape[1]) + 0.5, map(_short, grid.columns), rotation=45, ha="right", fontsize=8)
    axes.set_yticks(np.arange(grid.shape[0]) + 0.5, map(_short, grid.index), fontsize=8)
    axes.set(xlabel="diagnosis", ylabel="true cause", ylim=(grid.shape[0], 0))
    axes.grid(False)


def bars(category: str, share: str, label: str) -> Drawing:
    """Return a drawing of a share for each agent. Its table has `agent`, and the two columns that are named."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        names = list(table[category].unique())
        agents = list(table["agent"].unique())
        height = 0.3 * len(names) + 0.8  # inches for each row, and for the x axis
        _grow(axes, max(height - HEIGHT, 0))
        thickness = 0.8 / len(agents)  # a row's bars together reach 0.4 to either side of its centre
        handles = []
        for index, (_, rows) in enumerate(table.groupby("agent", sort=False)):
            centres = np.array([names.index(name) for name in rows[category]])
            places = centres + thickness * (index + 0.5) - 0.4
            handles.append(axes.barh(places, rows[share], thickness, color=COLOURS[index]))
        axes.set_yticks(range(len(names)), [_short(name) for name in names], fontsize=9)
        axes.set(xlabel=label, ylabel=category, xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.grid(False)
        _legend(axes, handles, agents)

    return draw
