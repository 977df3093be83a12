"""Finds in the user's files the line behind a fault that leaves no trace in the graph, such as a `detach()`.

The search only chooses which line to show. Whether there is a fault never depends on the script's text.
"""

import linecache
import re
from collections.abc import Iterable
from itertools import takewhile

from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Line

REACH = 12  # lines before and after a place
DEFINITION = re.compile(r"\s*(def|class) ")


def _code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).partition("#")[0]


def _lines_around(file: str, line: int) -> list[int]:
    """Return the lines of the same function that are within reach, the nearest first."""

    def is_inside(number: int) -> bool:
        return not DEFINITION.match(_code_at(file, number))

    after = takewhile(is_inside, range(line, line + REACH))
    before = takewhile(is_inside, range(line - 1, line - REACH, -1))
    return sorted([*after, *before], key=lambda number: abs(number - line))


def line_near(pattern: str, places: Iterable[Line | None]) -> Line | None:
    """Return the nearest line that matches, around the first of these places that has one."""
    for file, line in filter(None, places):
        for number in _lines_around(file, line):
            if re.search(pattern, _code_at(file, number)):
                return file, number
    return None


def line_anywhere(pattern: str, run: WatchedRun) -> Line | None:
    """Return the last line that matches in the files that run the loop or call the layers. It has the last word."""
    places = [*run.observed["lines"].values()]
    for layer in run.layers:
        places += layer["called_from"]
    for file in dict.fromkeys(file for file, _ in places):
        for number in range(len(linecache.getlines(file)), 0, -1):
            if re.search(pattern, _code_at(file, number)):
                return file, number
    return None
