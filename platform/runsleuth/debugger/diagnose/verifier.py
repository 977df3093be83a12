"""Reruns a script with fixes applied through hooks, and judges whether they cure it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from runsleuth.debugger.diagnose.checks.check import Check
from runsleuth.debugger.diagnose.checks.data import DATA_LEAKAGE
from runsleuth.debugger.diagnose.checks.run import WatchedRun
from runsleuth.debugger.diagnose.checks.table import examine
from runsleuth.debugger.diagnose.judgement import judge
from runsleuth.debugger.diagnose.metrics import Metric, Score, choose_metrics
from runsleuth.debugger.diagnose.script_run import Run
from runsleuth.debugger.evidence.records import Curves

Fixes = tuple[str, ...]  # fixes that are applied together. The empty tuple is the unchanged script
# A rerun is "no better than a guess" when it beats the first run, but has not learned.
Outcome = Literal["better", "no better than a guess", "unclear", "worse"]

NOISE_MULTIPLE = 2
MIN_IMPROVEMENT = 0.1  # relative to the error. Without it any change would pass, as a seeded rerun has no noise
SCHEDULE_FIX = "modify_config:remove_scheduler"
UPDATE_FIX = "fix_code:update_lost"


@dataclass(frozen=True)
class Attempt:
    """The result of one rerun with fixes."""

    fixes: Fixes
    metric: Metric
    before: float
    after: float = math.nan
    noise: float = math.nan  # how much an unchanged rerun differs from the first run
    outcome: Outcome = "unclear"
    failure: str | None = None  # why the rerun could not be judged, which leaves the three fields above unset
    defects: tuple[Check, ...] = ()  # that the rerun has

    @property
    def verified(self) -> bool:
        """Return whether the fixes cure the run: they help, and no defect is left."""
        return self.outcome == "better" and not self.defects


def one_fix_each(faults: Sequence[Check]) -> Fixes:
    """Return the first fix of each of these faults, which must all have one."""
    return tuple(check.fixes[0] for check in faults)


def plan_attempts(faults: Sequence[Check]) -> list[Fixes]:
    """Return what to try, in order: the first fault's fixes, then one for each fault together, then the rest."""
    fixable = [check for check in faults if check.fixes]
    first = [(fix,) for check in fixable[:1] for fix in check.fixes]
    together = [one_fix_each(fixable)] if len(fixable) > 1 else []
    rest = [(fix,) for check in fixable[1:] for fix in check.fixes]
    return first + together + rest


def _watched(run: Run) -> WatchedRun:
    assert run.observed
    return WatchedRun(run.observed, finished=run.ending == "finished")


def _as_checked(fixes: Fixes, run: WatchedRun) -> WatchedRun:
    """Return a rerun as the checks should see it, given the fixes that were applied."""
    observed = run.observed.copy()
    if SCHEDULE_FIX in fixes:  # the script's scheduler still counts its steps, but no step uses its rates
        observed["schedule"] = None
    if UPDATE_FIX in fixes:  # the script still clears or clips its gradients, but no step uses those
        observed["updates"] = []
    observed["earlier"] = _as_checked(fixes, run.earlier).observed if run.earlier else None
    return WatchedRun(observed, run.finished)


def _defects(run: WatchedRun) -> list[Check]:
    return [check for check in examine(run).signs if check.basis == "observed" and not check.is_minor]


def _why_unusable(run: Run) -> str | None:
    """Return why a rerun has no usable result, as a phrase that follows "the rerun", or None if it has one."""
    if run.ending == "timeout":
        return "hung, and was stopped at --timeout"
    if run.ending == "blocked":
        return f"was stopped by the sandbox: {run.blocked_by}"
    if run.ending == "crashed":
        return f"crashed: {run.error}" if run.error else "crashed"
    if run.probe_failure:
        return f"was partly missed by runsleuth's probe: {run.probe_failure}"
    return None if run.observed else "ended without training"


def _sampling_error(first: Score, second: Score) -> float:
    """Return the binomial standard error at the mean of two scores, or 0 if the number of rows is unknown."""
    share = (first.error + second.error) / 2
    return math.sqrt(share * (1 - share) / first.rows) if first.rows else 0.0


def _compare(fixes: Fixes, metric: Metric, before: Score, unchanged: Score, after: Score) -> Attempt:
    """Compare a fixed run with the better of the first run and an unchanged rerun, and with a guess."""
    is_finite = math.isfinite(before.error + unchanged.error)
    noise = abs(before.error - unchanged.error) if is_finite else 0.0
    chance = NOISE_MULTIPLE * max(noise, _sampling_error(before, after))

    def beats(error: float, other: float) -> bool:
        if math.isinf(other):
            return math.isfinite(error)
        return other - error > max(chance, MIN_IMPROVEMENT * abs(other))

    outcome: Outcome = "unclear"
    if beats(after.error, min(before.error, unchanged.error)):
        outcome = "better" if beats(after.error, after.guess) else "no better than a guess"
    elif beats(max(before.error, unchanged.error), after.error):
        outcome = "worse"
    return Attempt(fixes, metric, metric.value(before), metric.value(after), noise, outcome)


def _deciding_comparison(comparisons: Sequence[Attempt]) -> Attempt:
    """Return the first comparison that is clearly better or worse, or else the first of all."""
    clear = (comparison for comparison in comparisons if comparison.outcome in ("better", "worse"))
    return next(clear, comparisons[0])


class Verifier:
    """Reruns one script with fixes and judges the results. Each set of fixes is run at most once."""

    def __init__(self, original: Run, run_with: Callable[[Fixes], Run]) -> None:
        self.original = _watched(original)
        self.defects = _defects(self.original)
        self._run_with = run_with
        self._reruns: dict[Fixes, Run] = {}

    @property
    def tried(self) -> list[Fixes]:
        """Return the fixes that the script has been rerun with, in that order."""
        return [fixes for fixes in self._reruns if fixes]

    @property
    def validation_leaks(self) -> bool:
        """Return whether the validation rows were trained on, so that their scores prove nothing."""
        return DATA_LEAKAGE in self.defects

    def metrics(self, fixes: Fixes) -> list[Metric]:
        """Return the metrics that can judge these fixes. With none, a rerun would be of no use."""
        return choose_metrics(self.original, fixes, validation_leaks=self.validation_leaks)

    def _rerun(self, fixes: Fixes) -> Run:
        if fixes not in self._reruns:
            run = self._run_with(fixes)
            if run.ending == "interrupted":
                raise KeyboardInterrupt
            self._reruns[fixes] = run
        return self._reruns[fixes]

    def curves_with(self, fix: str) -> Curves:
        """Return the curves for an agent's restart. The env has no crashes, so a crash is shown as an infinite loss."""
        run = self._rerun((fix,))
        if run.observed and run.completed:
            return run.observed["evidence"]["curves"]
        return {**self.original.curves, "train_loss": [math.inf]}

    def try_until_verified(self, plan: Sequence[Fixes]) -> bool:
        """Rerun with each set of fixes until one is verified, and return whether one is. Cached reruns go first."""
        tried_first = sorted(plan, key=lambda fixes: fixes not in self.tried)
        return any(self.judge(fixes).verified for fixes in tried_first if self.metrics(fixes))

    def faults_under(self, fixes: Fixes) -> tuple[Check, ...]:
        """Return the faults that the checks find in the rerun with these fixes, which must have been judged."""
        run = _as_checked(fixes, _watched(self._rerun(fixes)))
        return judge(run, examine(run).signs, answer=None).faults

    def judge(self, fixes: Fixes) -> Attempt:
        """Rerun with these fixes, and compare the result with the first run. `metrics(fixes)` must not be empty."""
        metrics = self.metrics(fixes)

        def failed(reason: str) -> Attempt:
            score = metrics[0].read(self.original)
            assert score
            return Attempt(fixes, metrics[0], before=metrics[0].value(score), failure=reason)

        reason = _why_unusable(self._rerun(fixes))
        if reason:
            return failed(f"the rerun {reason}")
        reason = _why_unusable(self._rerun(()))
        if reason:
            return failed(f"the gain cannot be told from noise, since the unchanged rerun {reason}")

        fixed = _watched(self._rerun(fixes))
        unchanged = _watched(self._rerun(()))
        comparisons = []
        for metric in metrics:
            before = metric.read(self.original)
            again = metric.read(unchanged)
            after = metric.read(fixed)
            if before and again and after:
                comparisons.append(_compare(fixes, metric, before, again, after))
        if not comparisons:
            return failed(f"a rerun did not show {metrics[0].words}")
        return replace(_deciding_comparison(comparisons), defects=self._remaining_defects(fixed, fixes))

    def _remaining_defects(self, fixed: WatchedRun, fixes: Fixes) -> tuple[Check, ...]:
        """Return a rerun's defects, including those of the first run whose check could not run again."""
        task = fixed.observed["task"]
        unchecked = [check for check in self.defects if task not in check.tasks or check.skip_reason(fixed)]
        return (*_defects(_as_checked(fixes, fixed)), *unchecked)
