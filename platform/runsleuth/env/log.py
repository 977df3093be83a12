"""An episode as a debugging log: the evidence revealed so far, and the legal actions."""

import textwrap
from dataclasses import dataclass
from itertools import groupby

from runsleuth.catalog import INSPECTIONS
from runsleuth.env.case import Case
from runsleuth.evidence.text import describe, describe_curves


@dataclass(frozen=True)
class Entry:
    action: str
    legal: bool
    restarted_with: str | None  # the fix that a restart tried


def opening(case: Case) -> list[str]:
    return describe(case["evidence"], "optimizer") + describe(case["evidence"], "curves")


def answer(case: Case, entry: Entry) -> list[str]:
    if not entry.legal:
        return ["not allowed now"]
    if entry.action in INSPECTIONS:
        return describe(case["evidence"], INSPECTIONS[entry.action])
    if entry.restarted_with:
        curves = case["outcomes"][entry.restarted_with]["curves"] or case["evidence"]["curves"]
        return [f"with {entry.restarted_with}", *describe_curves(curves)]
    return []


def _menu(actions: list[str]) -> list[str]:
    lines = []
    for prefix, names in groupby(actions, key=lambda name: name.rpartition(":")[0]):
        options = ", ".join(name.rpartition(":")[2] for name in names)
        text = f"{prefix}: {options}" if prefix else options
        lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="      ")
    return lines


def render_log(case: Case, log: list[Entry], left: dict[str, int], legal: list[str]) -> str:
    lines = ["The run", *(f"  {line}" for line in opening(case))]
    for entry in log:
        lines += [f"> {entry.action}", *(f"  {line}" for line in answer(case, entry))]
    if legal:
        lines += ["Left: " + ", ".join(f"{count} {budget}" for budget, count in left.items()), "Legal actions"]
        lines += _menu(legal)
    return "\n".join(lines) + "\n"
