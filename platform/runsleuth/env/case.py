"""One case of a bank, as it was measured."""

from typing import Any, TypedDict

from runsleuth.evidence.records import Curves, Evidence


class Outcome(TypedDict):
    curves: Curves | None  # None: the fix changes nothing in this run, so its curves are the original's
    skill: float
    recovered: bool


class Case(TypedDict):
    id: int
    split: str
    cause: str
    bug: str | None
    oddity: str | None
    difficulty: int
    dataset: str
    architecture: str
    family: str
    steps: int
    missing: list[str]
    skill: float
    twin_skill: float
    recipe: dict[str, Any]
    evidence: Evidence
    outcomes: dict[str, Outcome]
