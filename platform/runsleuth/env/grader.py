"""Scores a whole episode from 0 to 1, for evaluation only. It shares no code or weights with the reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from runsleuth.catalog import DIAGNOSIS_PREFIX, HEALTHY
from runsleuth.env.case import Case
from runsleuth.env.log import Entry

RIGHT_CAUSE, RUN_WORKS, NO_WASTE = 0.5, 0.3, 0.2


@dataclass(frozen=True)
class Grade:
    diagnosis: str | None
    right: bool
    recovered: bool | None  # None for a healthy run, which has nothing to recover from
    score: float


def grade(case: Case, log: Sequence[Entry]) -> Grade:
    done = [entry for entry in log if entry.legal]
    named = [entry.action.removeprefix(DIAGNOSIS_PREFIX) for entry in done if entry.action.startswith(DIAGNOSIS_PREFIX)]
    right = named == [case["cause"]]
    recovered = any(case["outcomes"][entry.restarted_with]["recovered"] for entry in done if entry.restarted_with)
    healthy = case["cause"] == HEALTHY
    works = right if healthy else recovered
    # Every fix but the one that first recovers the run is waste. Thrift counts only once the run works,
    # or doing nothing would score.
    wasted = sum(entry.action in case["outcomes"] for entry in done) - recovered
    score = RIGHT_CAUSE * right + works * (RUN_WORKS + NO_WASTE / (1 + wasted))
    return Grade(named[0] if named else None, right, None if healthy else recovered, score)
