"""Defines a check: the fault that it detects, the tasks that it applies to, its messages, and its trial fixes."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, get_args

from runsleuth.debugger.catalog import CODE_BUG
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.evidence.facts import Line, Task

Basis = Literal["observed", "inferred"]

ANY_TASK: frozenset[Task] = frozenset(get_args(Task))
# Tasks with fixed targets. In GANs and RL the targets move as the model learns, so the loss need not fall.
STEADY_TASKS = ANY_TASK - {"adversarial", "reinforcement_learning"}
LABELLED_TASKS: frozenset[Task] = frozenset({"classification", "regression"})


class Strength(IntEnum):
    """How strongly a sign points to its fault."""

    POSSIBLE = 1  # necessary for the fault, but healthy runs show it too. The agent decides
    LIKELY = 2  # seldom seen without the fault
    CERTAIN = 3  # the fault itself was observed


@dataclass(frozen=True)
class Sign:
    """Evidence that a check has found: a message with the measured numbers, and the line that must change."""

    strength: Strength
    message: str
    line: Line | None
    change: str | None = None  # advice that replaces `Check.change` for this form of the fault


def _never_skip(_: WatchedRun) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Check:
    """Detects one fault, and holds the text that the diagnosis shows for it."""

    name: str  # a cause, or the `detail` of a code bug
    is_code_bug: bool = False
    is_minor: bool = False  # the fault explains no divergence or stall, so any other cause leads
    basis: Basis = "observed"  # whether the fault is seen directly, or inferred from its effects
    tasks: frozenset[Task] = ANY_TASK
    subject: str  # what it examines, in a few words, for the list of what was checked
    detect: Callable[[WatchedRun], Sign | None]
    skip_reason: Callable[[WatchedRun], str | None] = _never_skip  # returns why the check cannot run, if so
    summary: str  # the diagnosis's headline
    change: str  # advice on what to change in the script
    fixes: tuple[str, ...] = ()  # keys of `TRIAL_FIXES`, likeliest first

    @property
    def cause(self) -> str:
        """Return the cause that it reports."""
        return CODE_BUG if self.is_code_bug else self.name

    @property
    def detail(self) -> str | None:
        """Return the code bug that it reports, if it is one."""
        return self.name if self.is_code_bug else None
