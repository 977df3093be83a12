"""These records describe one case of a bank, as it was measured."""

from typing import Any, TypedDict

from runsleuth.debugger.evidence.records import Curves, Evidence


class Outcome(TypedDict):
    """This is what happened when the run was trained again with one fix."""

    curves: Curves | None  # None if the fix changes nothing in this run, so that its curves are the original's
    skill: float
    recovered: bool


class Case(TypedDict):
    """A case is one real training run, its true cause, and the outcome of every fix."""

    id: int
    split: str
    cause: str
    bug: str | None  # which one, if the cause is a code bug
    oddity: str | None  # something that looks wrong, and was measured to be harmless
    difficulty: int
    dataset: str
    architecture: str
    family: str  # of the architecture
    steps: int
    missing: list[str]  # the evidence that the script's style hides from the probe
    skill: float  # on clean rows: 0 is chance and 1 is perfect
    twin_skill: float  # of the same run without its fault
    recipe: dict[str, Any]  # the fields of the `Recipe` that repeats the run
    evidence: Evidence
    outcomes: dict[str, Outcome]  # by the fix's name
