"""Weighs a run's signs: observed defects first, then the causes that must be inferred, and last its health.

Each verdict rests on one of a few grounds, and its confidence is how often verdicts on that ground were right.
"""

from dataclasses import dataclass
from enum import Enum
from itertools import takewhile

from runsleuth.debugger.catalog import CAUSES, HEALTHY, V1_CAUSES
from runsleuth.debugger.diagnose.checks.check import LABELLED_TASKS, STEADY_TASKS, Check, Sign, Strength
from runsleuth.debugger.diagnose.checks.run import MIN_STEPS, SOME_GAIN, WatchedRun
from runsleuth.debugger.diagnose.head import shipped_head
from runsleuth.debugger.evidence.features import features

MIN_HEAD_PROBABILITY = 0.5  # that the head must give the agent's answer, for the run to count as familiar
MIN_HAND_WRITTEN_FALL = 0.3
NEARLY_ALL = 0.97


class Ground(Enum):
    """This is what a verdict rests on."""

    DEFECT = "the fault itself was observed"
    SYMPTOM = "an observed state that seldom has another cause"
    DECISIVE_SIGNS = "an inferred cause's decisive signs"
    AGENT = "the agent's answer, with the cause's necessary signs"
    CLEAR_HEALTH = "a good fit, and no sign of any cause"
    THIN_HEALTH = "progress, and no decisive sign"


# docs/diagnose.md has the counts behind these, and `experiments/diagnosis/score.py` makes such counts.
CONFIDENCE = {
    Ground.DEFECT: 0.9,
    Ground.SYMPTOM: 0.6,
    Ground.DECISIVE_SIGNS: 0.85,
    Ground.AGENT: 0.6,
    Ground.CLEAR_HEALTH: 0.9,
    Ground.THIN_HEALTH: 0.85,
}


@dataclass(frozen=True)
class Verdict:
    """A verdict names the faults, the first of which leads. With none, the run is healthy or there is a doubt."""

    ground: Ground | None = None  # None with a doubt
    faults: tuple[Check, ...] = ()
    rival: Check | None = None  # another cause whose signs are there
    doubt: str | None = None

    @property
    def confidence(self) -> float:
        """Return how often verdicts on the same ground were right."""
        return CONFIDENCE[self.ground] if self.ground else 0.0


def judge(run: WatchedRun, signs: dict[Check, Sign], answer: str | None) -> Verdict:
    """Return the verdict on a run. `answer` is the cause that the agent names, if any."""
    defects = [check for check in signs if check.basis == "observed"]
    if defects:
        defects.sort(key=lambda check: signs[check].strength, reverse=True)
        is_certain = signs[defects[0]].strength == Strength.CERTAIN
        return Verdict(Ground.DEFECT if is_certain else Ground.SYMPTOM, tuple(defects))

    is_trusted = answer is not None and _is_familiar(run, answer)
    decisive = [check for check, sign in signs.items() if sign.strength >= Strength.LIKELY]
    # A cause that comes before every decisive one in the table may be what produced their signs.
    earlier = takewhile(lambda check: check not in decisive, signs)
    agreed = [check for check in (*earlier, *decisive) if is_trusted and check.name == answer]
    if decisive or agreed:
        fault = (agreed or decisive)[0]
        rival = next((check for check in (*decisive, *signs) if check is not fault), None)
        return Verdict(Ground.DECISIVE_SIGNS if fault in decisive else Ground.AGENT, (fault,), rival)

    rival = next(iter(signs), None)
    doubt = _why_not_healthy(run)
    if answer is not None and answer not in CAUSES + V1_CAUSES:
        doubt = f'The agent names the cause "{answer}", which runsleuth does not know and cannot confirm'
    if doubt:
        return Verdict(rival=rival, doubt=doubt)
    is_clear = run.fits_well and not signs and (answer == HEALTHY or not is_trusted)
    return Verdict(Ground.CLEAR_HEALTH if is_clear else Ground.THIN_HEALTH, rival=rival)


def _is_familiar(run: WatchedRun, answer: str) -> bool:
    """Return whether a run resembles the agent's bank: it is of the same kind, and a second model reads it alike."""
    observed = run.observed
    if observed["task"] not in LABELLED_TASKS or observed["optimizers"] > 1 or not run.is_from_scratch:
        return False
    return shipped_head().by_fault(features(run.evidence)).get(answer, 0.0) >= MIN_HEAD_PROBABILITY


def _has_learned_more_than_the_mean(run: WatchedRun) -> bool:
    """Judge a loss that has no baseline. Its first steps remove much of it just by finding the targets' mean."""
    held_out = run.observed["held_out"]
    classes = held_out["classes"] if held_out else None
    if classes:
        return classes["accuracy"] > classes["commonest_label"] + SOME_GAIN
    keeps_falling = run.final_loss < (1 - SOME_GAIN) * min(run.eighths[1:4])
    return run.fall >= NEARLY_ALL or (run.fall >= MIN_HAND_WRITTEN_FALL and keeps_falling)


def _why_not_healthy(run: WatchedRun) -> str | None:
    """Say which positive evidence of health is missing, or return None if none is."""
    observed = run.observed
    nonfinite = observed["nonfinite"]
    if nonfinite and (nonfinite["weights_spoiled"] or not run.has_learned):
        if observed["nonfinite_batches"]:
            return "The inputs hold NaN or infinity, which is none of the known causes"
        return f"NaN or infinity appears at step {nonfinite['step']:,}, and no known cause fits"
    if run.curves["steps"] < MIN_STEPS:
        return f"No defect was observed, but {run.curves['steps']} steps are too few to judge. It takes {MIN_STEPS}"
    if observed["task"] not in STEADY_TASKS or observed["takes_turns"]:
        return "No defect was observed. In this kind of run the loss does not show whether it learns"

    has_baseline = run.curves["constant_loss"] is not None
    if run.final_loss < 0:
        return "No defect was observed. The loss is negative, as a sound density's can be, so it cannot show health"
    if not run.has_learned or not (has_baseline or _has_learned_more_than_the_mean(run)):
        if run.is_warming_up:
            return "No defect was observed. The run is still in its warm-up, so it is too early to judge"
        progress = (
            "has hardly fallen" if run.fall < SOME_GAIN or not has_baseline else "is about that of a constant guess"
        )
        return f"The loss {progress}, and no known cause fits"
    losses = run.curves["val_loss"]
    if losses and has_baseline and not min(losses) < run.baseline:
        return "The training loss falls, but the validation loss never beats a constant guess. No known cause fits"
    return None
