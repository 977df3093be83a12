"""This module writes an episode as a debugging log: the evidence revealed so far, and the legal actions."""

import textwrap
from dataclasses import dataclass
from itertools import groupby

from runsleuth.debugger.bank.case import Case
from runsleuth.debugger.catalog import INSPECTIONS
from runsleuth.debugger.evidence.text import describe, describe_curves

MENU_WIDTH = 100


@dataclass(frozen=True)
class Entry:
    """An entry records one action of an episode."""

    action: str
    legal: bool
    restarted_with: str | None  # the fix that a restart tried


def opening(case: Case) -> list[str]:
    """Return the lines that describe what is visible from the start: the optimizer and the curves."""
    return describe(case["evidence"], "optimizer") + describe(case["evidence"], "curves")


def answer(case: Case, entry: Entry) -> list[str]:
    """Return the lines that an action revealed. Choosing a fix or naming a cause reveals none."""
    if not entry.legal:
        return ["not allowed now"]
    if entry.action in INSPECTIONS:
        return describe(case["evidence"], INSPECTIONS[entry.action])
    if entry.restarted_with:
        curves = case["outcomes"][entry.restarted_with]["curves"] or case["evidence"]["curves"]
        return [f"with {entry.restarted_with}", *describe_curves(curves)]
    return []


def render_log(case: Case, log: list[Entry], left: dict[str, int], legal: list[str]) -> str:
    """Return the episode so far as text. While any action is `legal`, it ends with the budgets and a menu."""
    lines = ["The run", *_indented(opening(case))]
    for entry in log:
        lines.append(f"> {entry.action}")
        lines.extend(_indented(answer(case, entry)))
    if legal:
        budgets = ", ".join(f"{count} {budget}" for budget, count in left.items())
        lines.extend([f"Left: {budgets}", "Legal actions", *_menu(legal)])
    return "\n".join(lines) + "\n"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _menu(actions: list[str]) -> list[str]:
    """List the actions, writing a prefix such as `modify_config` once for all that share it."""
    lines = []
    for prefix, names in groupby(actions, key=lambda name: name.rpartition(":")[0]):
        options = ", ".join(name.rpartition(":")[2] for name in names)
        text = f"{prefix}: {options}" if prefix else options
        lines += textwrap.wrap(text, MENU_WIDTH, initial_indent="  ", subsequent_indent="      ")
    return lines
