"""Turns what the probe observed, and the cause that an agent named, into a diagnosis.

The agent chooses the cause. A classifier, the head, gives the confidence and says which code bug it is. Where the
evidence is too thin for either, the diagnosis names no cause.
"""

import math
from dataclasses import dataclass, replace

from runsleuth.agents.policy_loader import load_policy
from runsleuth.debugger.catalog import CODE_BUG, CODE_BUGS, HEALTHY
from runsleuth.debugger.diagnose.checks.advice import ADVICE, Advice
from runsleuth.debugger.diagnose.checks.findings import Finding, finding_at, findings, measurements
from runsleuth.debugger.diagnose.head import SHIPPED, cause_of, shipped_head
from runsleuth.debugger.diagnose.loss_plot import plot_losses
from runsleuth.debugger.evidence.curve_features import shape
from runsleuth.debugger.evidence.features import features
from runsleuth.debugger.evidence.records import Curves, Observed
from runsleuth.environments.offer import Agent

LABEL_MISMATCH = "label_mismatch"
MIN_STEPS = 20  # for any cause but a code bug, which shows at once
MIN_CONFIDENCE = 0.2
MAX_SHOWN_CONFIDENCE = 0.99
MIN_RUNNER_UP_SHARE = 0.25  # of the named cause's probability
MIN_NEAREST_PROBABILITY = 0.25  # for a fault to be mentioned where no cause is named
GENERAL_TOPICS = ("optimizer", "steps", "gradients")  # the measurements that are shown where no cause is named
# These two are shares of a constant prediction's loss, or of the first loss where that is unknown.
STALLED_ABOVE = 0.9
LEARNED_BELOW = 0.5


@dataclass(frozen=True)
class Diagnosis:
    """A diagnosis says what is wrong with a run, and prints as text. Its fields but `curves` are keys of `--json`."""

    cause: str | None  # None when the evidence does not allow one
    detail: str | None  # which code bug
    confidence: float
    summary: str
    runner_up: tuple[str, float] | None  # another cause, and its probability
    measurements: list[str]
    change: str | None
    findings: list[Finding]  # where there is a `change`, the first is the line that it concerns
    steps: int
    curves: Curves

    @property
    def advice(self) -> Advice | None:
        """Return the advice for the cause. A healthy run has none, and neither has a cause that a user has added."""
        fault = self.detail or self.cause
        return ADVICE.get(fault) if fault else None

    @property
    def advised_fixes(self) -> tuple[str, ...]:
        """Return the fixes by which hooks can make the advised change, likeliest first."""
        return self.advice.fixes if self.advice else ()

    def __str__(self) -> str:
        lines = [*self._heading(), ""]
        lines += [f"  {text}" for text in (*plot_losses(self.curves), *self.measurements)]
        other_findings = self.findings
        if self.change:
            at_fault, *other_findings = self.findings
            lines += ["", f"{at_fault.location()}  {at_fault.source()}", self.change]
        if other_findings:
            lines += ["", "Findings:"]
            lines += [f"  {finding.location()}  {finding.message}" for finding in other_findings]
        return "\n".join(lines)

    def _heading(self) -> list[str]:
        if self.cause:
            name = f"{self.cause}: {self.detail}" if self.detail else self.cause
            lines = [f"{self.summary} ({name}, {min(self.confidence, MAX_SHOWN_CONFIDENCE):.0%} confident)."]
        else:
            lines = [f"{self.summary}."]
        if self.runner_up:
            rival, probability = self.runner_up
            opening = "The runner-up" if self.cause else "The nearest"
            lines.append(f"{opening} is {rival}, at {probability:.0%}.")
        return lines


def default_agent() -> Agent:
    """Load the agent that ships with runsleuth."""
    return load_policy(SHIPPED / "policy")


def conclude(observed: Observed, cause: str | None) -> Diagnosis:
    """Return a diagnosis that claims no more than the evidence allows. `cause` is the agent's answer, if any."""
    evidence = observed["evidence"]
    by_fault = shipped_head().by_fault(features(evidence))
    by_cause: dict[str, float] = {}
    for fault, probability in by_fault.items():
        by_cause[cause_of(fault)] = by_cause.get(cause_of(fault), 0.0) + probability

    if _generalises(evidence["curves"]):  # then the labels fit, though the probe's simple models may not see how
        by_cause[HEALTHY] += by_cause.pop(LABEL_MISMATCH)
        if cause == LABEL_MISMATCH:
            cause = HEALTHY

    doubt = _reason_for_doubt(observed, cause, by_cause)
    if doubt:
        return _undecided(observed, doubt, by_cause)
    assert cause is not None  # or there would be doubt

    confidence = by_cause[cause]
    diagnosis = Diagnosis(
        cause=cause,
        detail=max(CODE_BUGS, key=lambda bug: by_fault[bug]) if cause == CODE_BUG else None,
        confidence=confidence,
        summary="The run has a fault for which runsleuth has no advice",
        runner_up=_likeliest(by_cause, besides=cause, at_least=MIN_RUNNER_UP_SHARE * confidence),
        measurements=[],
        change=None,
        findings=findings(observed),
        steps=observed["steps"],
        curves=evidence["curves"],
    )
    if cause == HEALTHY:
        return replace(diagnosis, summary=f"The run is healthy for steps 1 to {diagnosis.steps:,}")
    advice = diagnosis.advice
    if advice is None:
        return diagnosis
    return replace(
        diagnosis,
        summary=advice.summary,
        measurements=measurements(evidence, advice.topics),
        change=advice.change,
        findings=[finding_at(observed, advice.call, advice.summary), *findings(observed, named_bug=diagnosis.detail)],
    )


def _reason_for_doubt(observed: Observed, cause: str | None, by_cause: dict[str, float]) -> str | None:
    """Say why no cause can be named, or return None if the agent's answer stands."""
    stalled = _has_stalled(observed["evidence"]["curves"])
    if cause != CODE_BUG:
        if observed["steps"] < MIN_STEPS:
            return f"{observed['steps']} steps are too few to judge. It takes {MIN_STEPS}"
        if observed["several_losses"]:
            return "Several losses take turns, so their curve says nothing of the cause. No code bug was found"
        if observed["nonfinite_batches"] and stalled:
            return "The inputs hold NaN or infinity, which is none of the known causes"
    if cause is not None and cause not in by_cause:
        return f'The agent names the cause "{cause}", which runsleuth does not know and cannot confirm'
    if cause is None or by_cause[cause] < MIN_CONFIDENCE or (cause == HEALTHY and stalled):
        opening = "The loss has stalled, and" if stalled else "The loss falls, but"
        return f"{opening} the evidence fits no known cause well"
    return None


def _undecided(observed: Observed, reason: str, by_cause: dict[str, float]) -> Diagnosis:
    nearest = None
    if observed["steps"] >= MIN_STEPS and not observed["several_losses"]:
        nearest = _likeliest(by_cause, besides=HEALTHY, at_least=MIN_NEAREST_PROBABILITY)
    return Diagnosis(
        cause=None,
        detail=None,
        confidence=0.0,
        summary=reason,
        runner_up=nearest,
        measurements=measurements(observed["evidence"], GENERAL_TOPICS),
        change=None,
        findings=findings(observed),
        steps=observed["steps"],
        curves=observed["evidence"]["curves"],
    )


def _likeliest(by_cause: dict[str, float], *, besides: str, at_least: float) -> tuple[str, float] | None:
    """Return the likeliest other cause with its probability, if that is high enough to mention."""
    others = [cause for cause in by_cause if cause != besides]
    likeliest = max(others, key=lambda cause: by_cause[cause])
    return (likeliest, by_cause[likeliest]) if by_cause[likeliest] >= at_least else None


def _has_stalled(curves: Curves) -> bool:
    """Return whether the training loss has blown up, or ends about where an untrained model's would."""
    losses = curves["train_loss"]
    if losses and not math.isfinite(losses[-1]):
        return True
    run = shape(curves)
    untrained = 1 if curves["constant_loss"] else run.start  # the first loss may be negative
    least_fall = (1 - STALLED_ABOVE) * max(abs(untrained), 1)
    last_quarter = run.train[-2:].mean()
    return bool(last_quarter > untrained - least_fall)


def _generalises(curves: Curves) -> bool:
    """Return whether the training loss and the validation loss both end low."""
    run = shape(curves)
    return run.validation is not None and max(run.train[-1], run.validation[-1]) < LEARNED_BELOW
