"""Kinds of chart. Each is drawn from one tidy table, which is also what goes into its CSV."""

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, PercentFormatter

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555", "#B8A800")
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is a dollar
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
WIDTH, HEIGHT, LEGEND_LINE = 5.6, 3.2, 0.19  # inches
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    table: pd.DataFrame
    draw: Callable[[Axes, pd.DataFrame], None]

    def svg(self) -> str:
        with matplotlib.rc_context(STYLE | {"svg.hashsalt": self.name}):
            figure = Figure((WIDTH, HEIGHT), layout="constrained")
            self.draw(figure.subplots(), self.table)
            text = io.StringIO()
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return text.getvalue()[text.getvalue().index("<svg") :]

    def csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

        def inert(cell: Any) -> Any:
            return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell

        return self.table.astype(object).map(inert).rename(columns=inert).to_csv(index=False)


def _short(text: object, width: int = 70) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return "\n".join(textwrap.wrap(printable, width, max_lines=2, placeholder="...")) or printable


def _grow(axes: Axes, inches: float) -> Figure:
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.set_figheight(figure.get_figheight() + inches)
    return figure


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[object]) -> None:
    texts = [_short(label) for label in labels]
    columns = int(np.clip(64 // (max(map(len, texts)) + 6), 1, 4))
    rows = sum(text.count("\n") + 1 for text in texts) / columns
    _grow(axes, LEGEND_LINE * np.ceil(rows)).legend(handles, texts, loc="outside lower left", ncols=columns)


def curves(label: str, *, log: bool = False, share: bool = False) -> Callable[[Axes, pd.DataFrame], None]:
    """Columns: `series`, `env_steps`, `iqm`, `low`, `high`, and `promoted_to` on the rows that get a mark."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        handles, groups = [], table.groupby("series", sort=False)
        for index, (_, rows) in enumerate(groups):
            colour, dashes = COLOURS[index % len(COLOURS)], ("-", "--", ":")[index // len(COLOURS) % 3]
            marker = "o" if len(rows) == 1 else None
            handles += axes.plot(rows["env_steps"], rows["iqm"], dashes, color=colour, marker=marker, linewidth=1.5)
            axes.fill_between(rows["env_steps"], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
            if "promoted_to" in rows:
                marks = rows[rows["promoted_to"].notna()]
                axes.plot(marks["env_steps"], marks["iqm"], "^", color=colour, markeredgecolor="white", markersize=8)
        axes.set(xlabel="env steps", ylabel=label, yscale="log" if log and (table["iqm"] > 0).any() else "linear")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if axes.get_yscale() == "log":
            if axes.get_ylim()[1] < 300 * axes.get_ylim()[0]:
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, handles, list(table["series"].unique()))

    return draw


def dots(label: str, *, from_zero: bool = False) -> Callable[[Axes, pd.DataFrame], None]:
    """Columns: `setting`, `iqm`, `low`, `high`."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        places = np.arange(len(table))
        _grow(axes, 0.36 * len(table) + 0.8 - HEIGHT)
        axes.hlines(places, table["low"], table["high"], color=COLOURS[0], linewidth=2)
        axes.plot(table["iqm"], places, "o", color=COLOURS[0])
        axes.set_yticks(places, [_short(setting, 30) for setting in table["setting"]], fontsize=9)
        axes.set(xlabel=label, ylim=(len(table) - 0.5, -0.5))
        if from_zero:
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])

    return draw


def against(key: str, label: str) -> Callable[[Axes, pd.DataFrame], None]:
    """Columns: `value`, `score` for each trial, and the `iqm`, `low` and `high` of that value."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        places, values = table["value"], table["value"].drop_duplicates()
        if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values) or len(values) <= 6:
            places = pd.Series(pd.factorize(table["value"], use_na_sentinel=False)[0], table.index)
            axes.set_xticks(range(len(values)), [_short(value, 60 // len(values) + 4) for value in values])
            axes.set_xlim(-0.5, len(values) - 0.5)
        elif values.min() > 0 and values.max() > 20 * values.min():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.plot(places, table["score"], ".", color="#999999")
        axes.vlines(places, table["low"], table["high"], color=COLOURS[0], linewidth=2)
        axes.plot(places, table["iqm"], "_", color=COLOURS[0], markersize=16, markeredgewidth=2)
        axes.set(xlabel=_short(key), ylabel=label)

    return draw


def confusion(axes: Axes, table: pd.DataFrame) -> None:
    """Columns: `cause`, `diagnosis`, `share`."""
    grid = table.pivot(index="cause", columns="diagnosis", values="share")
    grid = grid.reindex(index=table["cause"].unique(), columns=table["diagnosis"].unique())
    _grow(axes, 1.6)
    axes.pcolormesh(grid.to_numpy(), cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(grid.to_numpy()):
        if share >= 0.005:
            colour = "white" if share > 0.5 else "black"
            axes.text(column + 0.5, row + 0.5, f"{100 * share:.0f}", ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(np.arange(grid.shape[1]) + 0.5, map(_short, grid.columns), rotation=45, ha="right", fontsize=8)
    axes.set_yticks(np.arange(grid.shape[0]) + 0.5, map(_short, grid.index), fontsize=8)
    axes.set(xlabel="diagnosis", ylabel="true cause", ylim=(grid.shape[0], 0))
    axes.grid(False)


def bars(category: str) -> Callable[[Axes, pd.DataFrame], None]:
    """Columns: the category, `agent`, `accuracy`."""

    def draw(axes: Axes, table: pd.DataFrame) -> None:
        names, agents = list(table[category].unique()), list(table["agent"].unique())
        _grow(axes, max(0.3 * len(names) + 0.8 - HEIGHT, 0))
        handles, thickness = [], 0.8 / len(agents)
        for index, (_, rows) in enumerate(table.groupby("agent", sort=False)):
            places = np.array([names.index(name) for name in rows[category]]) + thickness * (index + 0.5) - 0.4
            handles.append(axes.barh(places, rows["accuracy"], thickness, color=COLOURS[index]))
        axes.set_yticks(range(len(names)), [_short(name) for name in names], fontsize=9)
        axes.set(xlabel="diagnosis accuracy", ylabel=category, xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.grid(False)
        _legend(axes, handles, agents)

    return draw
