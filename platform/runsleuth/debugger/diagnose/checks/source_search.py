"""Searches the user's source for the line to blame, when the autograd graph has no record of it, as for `detach()`.

The search only chooses which line to show. Whether there is a fault never depends on the script's text.
"""

import functools
import linecache
import re
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Line

REACH = 11  # lines before and after a place
DEFINITION = re.compile(r"\s*(def|class) (?P<name>\w+)")
NUMBER = r"(?<![\w\[])\.?\d"  # the start of a literal
LITERAL = re.compile(r"(?<![\w\[.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
SETTING = re.compile(r"[\"'](\w+|\w*16-true)[\"']")  # a key or a precision, as in group["lr"] or dtype="bfloat16"
SETS_EVAL_MODE = r"\.eval\(\)|\.train\((mode=)?False"
TEXT_TOKENS = ("COMMENT", "STRING", "FSTRING_MIDDLE")


@functools.lru_cache(maxsize=16)
def _without_text(source: tuple[str, ...]) -> list[str]:
    """Blank out comments and strings. A string that is a `SETTING` stays, for patterns that begin with its quote."""
    lines = list(source)
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(source).__next__):
            if tokenize.tok_name[token.type] in TEXT_TOKENS and not SETTING.fullmatch(token.string):
                for number in range(token.start[0], token.end[0] + 1):
                    line = lines[number - 1]
                    start = token.start[1] if number == token.start[0] else 0
                    end = token.end[1] if number == token.end[0] else len(line)
                    lines[number - 1] = line[:start] + " " * (end - start) + line[end:]
    return lines


def _code_at(file: str, line: int) -> str:
    lines = _without_text(tuple(linecache.getlines(file)))
    return lines[line - 1] if 0 < line <= len(lines) else ""


def _matches(pattern: str, code: str) -> bool:
    """Return whether a pattern has a match that does not begin inside a string."""
    strings = [setting.span() for setting in SETTING.finditer(code)]
    return any(not any(start < match.start() < end for start, end in strings) for match in re.finditer(pattern, code))


def _lines_around(file: str, line: int, before: int = REACH, after: int = REACH) -> list[int]:
    """Return the lines of the same function that are within reach, the nearest first."""

    def is_inside(number: int) -> bool:
        return not DEFINITION.match(_code_at(file, number))

    later = takewhile(is_inside, range(line, line + after + 1))
    earlier = takewhile(is_inside, range(line - 1, line - before - 1, -1))
    return sorted([*later, *earlier], key=lambda number: abs(number - line))


def line_near(pattern: str, places: Iterable[Line | None], before: int = REACH, after: int = REACH) -> Line | None:
    """Return the nearest line that matches, around the first of these places that has one."""
    for file, line in filter(None, places):
        for number in _lines_around(file, line, before, after):
            if _matches(pattern, _code_at(file, number)):
                return file, number
    return None


def line_in_data(pattern: str, run: WatchedRun) -> Line | None:
    """Return a line that matches in the script's collator, or else in its data set's `__getitem__`."""
    return line_near(pattern, map(run.observed["lines"].get, ("collator", "dataset")))


def _literals(line: Line) -> list[float]:
    return list(map(float, LITERAL.findall(_code_at(*line))))


def setting_line(name: str, call: str, run: WatchedRun, value: float | None = None) -> Line | None:
    """Return the line that gives a setting its number: a kind of call itself, or one whose variable matches `name`.

    If the setting's `value` is known, a line that spells it out comes first.
    """
    line = run.line(call)
    named = rf"(?i)({name})\w*[\"']?(\s*:\s*float)?\s*[=:]\s*"
    literals = _literals(line) if line and line != run.line("backward") else []
    if value in literals or (literals and value is None):
        return line
    files = {file for file, _ in run.observed["lines"].values()}
    for file in sorted(files) if value is not None else []:
        for found, _ in _matching_lines(named + NUMBER, file):
            if value in _literals(found):
                return found
    return line_near(named + NUMBER, [line]) or line_anywhere(named + NUMBER, run) or line


def last_argument_line(line: Line | None) -> Line | None:
    """Return the line just above a call that assigns its last argument, or else the call's own line."""
    name = re.search(r"(?<![\w.])([a-zA-Z_]\w*)\)\s*$", _code_at(*line)) if line else None
    return (line_near(rf"^\s*{name[1]}\s*=", [line], after=0) if name else None) or line


def _matching_lines(pattern: str, file: str) -> Iterator[tuple[Line, str]]:
    """Yield each line of a file that matches, with the name of the latest function or class before it."""
    owner = ""
    for number, code in enumerate(_without_text(tuple(linecache.getlines(file))), start=1):
        definition = DEFINITION.match(code)
        if definition:
            owner = definition["name"]
        elif _matches(pattern, code) and not code.lstrip().startswith("@"):
            yield (file, number), owner


def line_anywhere(pattern: str, run: WatchedRun) -> Line | None:
    """Return a line that matches in the files that run the loop or make and call the layers.

    A match near a line that is known to have run is preferred, then one in a function that such lines mention.
    Among equals the last is taken, since a later assignment overrides an earlier one.
    """
    places: list[Line | None] = [*run.observed["lines"].values()]
    for layer in run.layers:
        places += [*layer["called_from"], layer["made_at"]]
    known = {(file, line) for file, line in filter(None, places)}  # A report that came as JSON has them as lists.
    near = {(file, number) for file, line in known for number in _lines_around(file, line)}
    named = {word for line in near for word in re.findall(r"\w+", _code_at(*line))}
    matches = [match for file in {file for file, _ in known} for match in _matching_lines(pattern, file)]
    ranked = [(line in near, owner in named, line) for line, owner in matches]
    return max(ranked)[-1] if ranked else None
