"""These records describe the cases of a bank, as they were measured."""

from typing import Any, TypedDict

from runsleuth.debugger.evidence.records import Curves, Evidence


class Outcome(TypedDict):
    """This is what happened when the run was trained again with one fix."""

    curves: Curves | None  # None if the fix changes nothing in this run, so that its curves are the original's
    skill: float
    recovered: bool


class MeasuredRun(TypedDict):
    """This is one real training run, with the outcome of every fix."""

    id: int
    split: str
    bug: str | None  # which one, if the run has a code bug
    oddity: str | None  # something that looks wrong, and was measured to be harmless
    dataset: str
    architecture: str
    family: str  # of the architecture
    steps: int
    missing: list[str]  # the evidence that the script's style hides from the probe
    skill: float  # on clean rows: 0 is chance and 1 is perfect
    twin_skill: float  # of the same run without any fault
    recipe: dict[str, Any]  # the fields of the `Recipe` that repeats the run
    evidence: Evidence
    outcomes: dict[str, Outcome]  # by the fix's name


class Case(MeasuredRun):
    """A case of format 1 is a run with one cause."""

    cause: str
    difficulty: int


class State(MeasuredRun):
    """A case of format 2 is one state of a workload: the run with some of the workload's three faults."""

    workload: int
    faults: list[str]  # each is a cause, or the name of a code bug
    repairs: dict[str, int]  # for the cause of each fault, the id of the state without it
    task: str
    adapted: bool  # The model is pretrained, and learns through LoRA adapters.
