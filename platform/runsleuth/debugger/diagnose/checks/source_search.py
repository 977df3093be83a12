"""Finds in the user's files the line behind a fault that leaves no trace in the graph, such as a `detach()`.

The search only chooses which line to show. Whether there is a fault never depends on the script's text.
"""

import linecache
import re
from collections.abc import Iterable

from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Line

LINES_BEFORE = 3
LINES_AFTER = 12


def _code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).partition("#")[0]


def line_near(pattern: str, places: Iterable[Line]) -> Line | None:
    """Return the first line that matches at or shortly after one of these places, or just before it."""
    for file, line in places:
        for number in (*range(line, line + LINES_AFTER), *range(line - 1, line - 1 - LINES_BEFORE, -1)):
            if re.search(pattern, _code_at(file, number)):
                return file, number
    return None


def line_anywhere(pattern: str, run: WatchedRun) -> Line | None:
    """Return the first line that matches in the files that run the loop, or that make and call the layers."""
    places = [*run.observed["lines"].values()]
    for layer in run.layers:
        places += layer["called_from"]
    for file in dict.fromkeys(file for file, _ in places):
        for number in range(1, len(linecache.getlines(file)) + 1):
            if re.search(pattern, _code_at(file, number)):
                return file, number
    return None
