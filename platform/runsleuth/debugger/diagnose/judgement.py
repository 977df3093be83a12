"""Decides the verdict on a run from the signs that the checks found, and the agent's answer.

Directly observed defects come first, then inferred causes. A run with neither is healthy only if its loss shows that it
learned, and otherwise the verdict is inconclusive. A verdict's confidence is the measured accuracy of its kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import takewhile

from runsleuth.debugger.catalog import CAUSES, V1_CAUSES
from runsleuth.debugger.diagnose.checks.check import LABELLED_TASKS, STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.findings import contradictions
from runsleuth.debugger.diagnose.checks.run import MIN_STEPS, SOME_IMPROVEMENT, WatchedRun
from runsleuth.debugger.diagnose.classifier import shipped_classifier
from runsleuth.debugger.evidence.features import features

MIN_CLASSIFIER_PROBABILITY = 0.5  # that the classifier must give the agent's answer, for it to be trusted
# Thresholds on `WatchedRun.loss_drop`, for a hand-written loss, which has no baseline.
MIN_HAND_WRITTEN_DROP = 0.3
NEARLY_ALL = 0.97
WIDE_GAP = 0.25  # between the training and validation accuracies
LOST_PROGRESS = 0.25  # the share of a phase's progress that the next may not lose


class VerdictKind(Enum):
    """The kind of evidence behind a verdict."""

    DEFECT = "the fault itself was observed"
    SYMPTOM = "an observed state that seldom has another cause"
    DECISIVE_SIGNS = "an inferred cause's decisive signs"
    AGENT = "the agent's answer, with the cause's necessary signs"
    HEALTH = "progress, and no decisive sign"


# docs/benchmarks.md has the counts behind these, and `experiments/diagnosis/score.py` makes such counts.
CONFIDENCE = {
    VerdictKind.DEFECT: 0.75,
    VerdictKind.SYMPTOM: 0.75,
    VerdictKind.DECISIVE_SIGNS: 0.8,
    VerdictKind.AGENT: 0.5,
    VerdictKind.HEALTH: 0.75,
}


@dataclass(frozen=True)
class Verdict:
    """The faults of a run, the main one first. With none, the run is healthy unless `why_inconclusive` is set."""

    kind: VerdictKind | None = None  # None if it is inconclusive
    faults: tuple[Check, ...] = ()
    runner_up: Check | None = None  # another cause whose signs are there
    why_inconclusive: str | None = None

    @property
    def confidence(self) -> float:
        """Return how often verdicts of this kind were right."""
        return CONFIDENCE[self.kind] if self.kind else 0.0


def judge(run: WatchedRun, signs: dict[Check, Sign], answer: str | None) -> Verdict:
    """Return the verdict on a run. `answer` is the cause that the agent names, if any."""
    defects = [check for check in signs if check.basis == "observed"]
    defects.sort(key=lambda check: (check.is_minor, -signs[check].strength))
    if all(check.is_minor for check in defects):
        inferred = _infer(run, {check: sign for check, sign in signs.items() if not check.is_minor}, answer)
        if inferred.faults or not defects:
            return replace(inferred, faults=(*inferred.faults, *defects))
    is_certain = signs[defects[0]].strength == Strength.CERTAIN
    return Verdict(VerdictKind.DEFECT if is_certain else VerdictKind.SYMPTOM, tuple(defects))


def _infer(run: WatchedRun, signs: dict[Check, Sign], answer: str | None) -> Verdict:
    is_trusted = answer is not None and _can_trust_agent(run, answer)
    decisive = [check for check, sign in signs.items() if sign.strength >= Strength.LIKELY]
    # A cause that comes before every decisive one in the table may be what produced their signs.
    earlier = takewhile(lambda check: check not in decisive, signs)
    agreed = [check for check in (*earlier, *decisive) if is_trusted and check.name == answer]
    if decisive or agreed:
        fault = (agreed or decisive)[0]
        runner_up = next((check for check in (*decisive, *signs) if check is not fault), None)
        return Verdict(VerdictKind.DECISIVE_SIGNS if fault in decisive else VerdictKind.AGENT, (fault,), runner_up)

    runner_up = next(iter(signs), None)
    why_inconclusive = _why_not_healthy(run)
    if answer is not None and answer not in CAUSES + V1_CAUSES:
        why_inconclusive = f'The agent names the cause "{answer}", which runsleuth does not know and cannot confirm'
    if why_inconclusive:
        return Verdict(runner_up=runner_up, why_inconclusive=why_inconclusive)
    return Verdict(VerdictKind.HEALTH, runner_up=runner_up)


def _can_trust_agent(run: WatchedRun, answer: str) -> bool:
    """Return whether the run is like those that the agent was trained on, and the classifier agrees with `answer`."""
    observed = run.observed
    if observed["task"] not in LABELLED_TASKS or observed["optimizers"] > 1 or not run.is_from_scratch:
        return False
    return shipped_classifier().by_fault(features(run.evidence)).get(answer, 0.0) >= MIN_CLASSIFIER_PROBABILITY


def _has_learned_more_than_the_mean(run: WatchedRun) -> bool:
    """Judge a loss with no baseline. An early drop is not enough, since learning the targets' mean gives one too."""
    held_out = run.observed["held_out"]
    classes = held_out["classes"] if held_out else None
    if classes:
        return classes["accuracy"] > classes["commonest_label"] + SOME_IMPROVEMENT
    keeps_falling = run.final_loss < (1 - SOME_IMPROVEMENT) * min(run.loss_by_eighth[1:4])
    return run.loss_drop >= NEARLY_ALL or (run.loss_drop >= MIN_HAND_WRITTEN_DROP and keeps_falling)


def _why_not_healthy(run: WatchedRun) -> str | None:
    """Say which positive evidence of health is missing, or return None if none is."""
    observed = run.observed
    nonfinite = observed["nonfinite"]
    if nonfinite and (nonfinite["weights_spoiled"] or not run.has_learned):
        return f"NaN or infinity appears at step {nonfinite['step']:,}, and no known cause fits"
    if run.curves["steps"] < MIN_STEPS:
        return f"No defect was observed, but {run.curves['steps']} steps are too few to judge: {MIN_STEPS} are needed"
    if observed["task"] not in STEADY_TASKS or observed["takes_turns"]:
        return "No defect was observed. In this kind of run the loss does not show whether it learns"
    if observed["task"] == "unknown":
        return "No defect was observed, but most checks cannot read this kind of run"

    has_baseline = run.curves["constant_loss"] is not None
    if run.final_loss < 0:
        return "No defect was observed. The loss is negative, as a log-likelihood loss can be, so it cannot show health"
    if not run.has_learned or not (has_baseline or _has_learned_more_than_the_mean(run)):
        if run.is_warming_up:
            return "No defect was observed. The run is still in its warm-up, so it is too early to judge"
        progress = (
            "has hardly fallen"
            if run.loss_drop < SOME_IMPROVEMENT or not has_baseline
            else "is about that of a constant guess"
        )
        return f"The loss {progress}, and no known cause fits"
    contradiction = next(_contradictions(run), None)
    return f"The training loss falls, but {contradiction}. No known cause fits" if contradiction else None


def _contradictions(run: WatchedRun) -> Iterator[str]:
    """Yield what speaks against the health of a run that learns its loss."""
    losses = run.curves["val_loss"]
    if losses and run.curves["constant_loss"] is not None and not losses[-1] < run.baseline:
        yield "the validation loss ends no better than a constant guess"
    held_out = run.observed["held_out"]
    trained = run.observed["classes"]
    if (
        trained
        and held_out
        and held_out["classes"]
        and trained["accuracy"] > held_out["classes"]["accuracy"] + WIDE_GAP
    ):
        yield "the validation accuracy is far below the training accuracy"
    earlier = run.earlier
    if earlier and run.continues and run.loss_drop < (1 - LOST_PROGRESS) * earlier.loss_drop:
        yield "the last phase ends worse than the one before"
    yield from (message for _, message in contradictions(run))
