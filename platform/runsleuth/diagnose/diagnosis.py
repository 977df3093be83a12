"""From what was observed and what an agent says, to a diagnosis that claims no more than the evidence allows."""

import math
from collections import Counter
from dataclasses import dataclass

from runsleuth.agents.evaluation import Agent
from runsleuth.catalog import CODE_BUG, CODE_BUGS, HEALTHY
from runsleuth.diagnose.advice import ADVICE
from runsleuth.diagnose.explaining import explain
from runsleuth.diagnose.findings import Finding, findings, located, measurements
from runsleuth.diagnose.head import SHIPPED, cause_of, shipped_head
from runsleuth.evidence.curve_features import shape
from runsleuth.evidence.features import features
from runsleuth.evidence.records import Curves, Observed
from runsleuth.policies import load_policy

MISMATCH = "label_mismatch"
FEWEST_STEPS = 20  # for any cause but a code bug, which shows at once
LEAST_CONFIDENCE, CLOSE = 0.2, 0.25
STALLED, LEARNED = 0.9, 0.5  # of a constant guess's loss, or where that is unknown of the first


@dataclass(frozen=True)
class Diagnosis:
    cause: str | None
    detail: str | None  # which code bug
    confidence: float
    summary: str
    runner_up: tuple[str, float] | None
    measurements: list[str]
    change: str | None
    findings: list[Finding]  # the cause's own line first, where there is a cause
    steps: int
    curves: Curves

    def __str__(self) -> str:
        return explain(self)


def default_agent() -> Agent:
    return load_policy(SHIPPED / "policy")


def has_stalled(curves: Curves) -> bool:
    if not all(map(math.isfinite, curves["train_loss"][-1:])):
        return True
    run = shape(curves)
    level = 1 if curves["constant_loss"] else run.start  # in units of the first loss, which may be negative
    return bool(run.train[-2:].mean() > level - (1 - STALLED) * max(abs(level), 1))


def _generalises(curves: Curves) -> bool:
    run = shape(curves)
    return run.validation is not None and max(run.train[-1], run.validation[-1]) < LEARNED


def _doubt(cause: str | None, confidence: float, observed: Observed) -> str | None:
    if cause != CODE_BUG and observed["steps"] < FEWEST_STEPS:
        return f"{observed['steps']} steps are too few to judge. It takes {FEWEST_STEPS}"
    if cause != CODE_BUG and observed["several_losses"]:
        return "Several losses take turns, so their curve says nothing of the cause. No code bug was found"
    stalled = has_stalled(observed["evidence"]["curves"])
    if observed["nonfinite_batches"] and stalled and cause != CODE_BUG:
        return "The inputs hold NaN or infinity, which is none of the known causes"
    if cause is None or confidence < LEAST_CONFIDENCE or (cause == HEALTHY and stalled):
        return f"The loss {'has stalled, and' if stalled else 'falls, but'} the evidence fits no known cause well"
    return None


def conclude(observed: Observed, cause: str | None) -> Diagnosis:
    evidence, steps = observed["evidence"], observed["steps"]
    by_fault, chances = shipped_head().by_fault(features(evidence)), Counter[str]()
    for name, chance in by_fault.items():
        chances[cause_of(name)] += chance  # type: ignore[assignment]
    if _generalises(evidence["curves"]):  # then the labels fit, though the probe's simple models may not see how
        chances[HEALTHY] += chances.pop(MISMATCH)
        cause = HEALTHY if cause == MISMATCH else cause
    confidence, seen = float(chances[cause or ""]), findings(observed)
    [(rival, rival_chance)] = (chances - Counter({cause or "": 1})).most_common(1) or [("", 0)]
    if doubt := _doubt(cause, confidence, observed):
        guess = next((own for own in chances.most_common() if own[0] != HEALTHY and own[1] >= CLOSE), None)
        guess = guess if steps >= FEWEST_STEPS and not observed["several_losses"] else None
        general = [text for name, text in measurements(evidence) if name in ("optimizer", "steps", "gradients")]
        return Diagnosis(None, None, 0.0, doubt, guess, general, None, seen, steps, evidence["curves"])
    runner_up = (str(rival), float(rival_chance)) if rival_chance >= CLOSE * confidence else None
    detail = max(CODE_BUGS, key=by_fault.__getitem__) if cause == CODE_BUG else None
    if (advice := ADVICE.get(detail or cause or "")) is None:
        summary = f"The run is healthy for steps 1 to {steps:,}"
        return Diagnosis(cause, None, confidence, summary, runner_up, [], None, seen, steps, evidence["curves"])
    behind = [text for name, text in measurements(evidence) if name in advice.sections]
    seen = [located(observed, advice.summary, advice.place), *findings(observed, besides=detail)]
    return Diagnosis(
        cause, detail, confidence, advice.summary, runner_up, behind, advice.change, seen, steps, evidence["curves"]
    )
