"""Defines a check: what it looks for, where that means something, what it says, and how to try its fix."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, get_args

from runsleuth.debugger.catalog import CODE_BUG
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Line, Task

Basis = Literal["observed", "inferred"]

ANY_TASK: frozenset[Task] = frozenset(get_args(Task))
# In the others the targets move as the model learns, so the loss need not fall.
STEADY_TASKS = ANY_TASK - {"adversarial", "reinforcement_learning"}
LABELLED_TASKS: frozenset[Task] = frozenset({"classification", "regression"})


class Strength(IntEnum):
    """This says how much a sign proves."""

    POSSIBLE = 1  # the cause cannot be present without it, but healthy runs show it too. The agent decides
    LIKELY = 2  # it is seldom seen without the cause
    CERTAIN = 3  # it is the fault itself


@dataclass(frozen=True)
class Sign:
    """A sign is what a check has found: a sentence with the numbers, and the line that must change."""

    strength: Strength
    message: str
    line: Line | None
    change: str | None = None  # where the check's own does not fit this form of the fault


def _always(_: WatchedRun) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Check:
    """A check looks for one fault."""

    name: str  # a cause, or the `detail` of a code bug
    is_code_bug: bool = False
    basis: Basis = "observed"
    tasks: frozenset[Task] = ANY_TASK
    subject: str  # what it examines, in a few words, for the list of what was checked
    look: Callable[[WatchedRun], Sign | None]
    obstacle: Callable[[WatchedRun], str | None] = _always  # says why it cannot be made on a run
    summary: str
    change: str
    fixes: tuple[str, ...] = ()  # keys of `HOOK_FIXES`, likeliest first

    @property
    def cause(self) -> str:
        """Return the cause that it reports."""
        return CODE_BUG if self.is_code_bug else self.name

    @property
    def detail(self) -> str | None:
        """Return the code bug that it reports, if it is one."""
        return self.name if self.is_code_bug else None
