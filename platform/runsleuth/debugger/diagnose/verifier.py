"""Reruns a script with a fix applied through hooks, and judges whether the gain is more than noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runsleuth.debugger.diagnose.script_run import Run
from runsleuth.debugger.evidence.records import Curves

NOISE_MULTIPLE = 2
MIN_GAIN = 0.1  # of the loss: a seeded script reruns with no noise at all, and any change would pass


@dataclass(frozen=True)
class Attempt:
    """An attempt compares the final training loss without a fix and with it."""

    fix: str
    before: float
    after: float
    noise: float  # how much an unchanged rerun differs from the first run
    verified: bool


def final_loss(curves: Curves) -> float:
    """Return the mean training loss over the last quarter of a run, or infinity if it blew up there."""
    losses = curves["train_loss"]
    quarter = max(len(losses) // 4, 1)
    last_losses = np.array(losses[-quarter:])
    return float(last_losses.mean()) if np.isfinite(last_losses).all() else math.inf


class Verifier:
    """A verifier reruns one script, at most once for each fix. A fix of None stands for the unchanged script."""

    def __init__(self, original: Curves, run_with_fix: Callable[[str | None], Run]) -> None:
        self._original = original
        self._run_with_fix = run_with_fix
        self._curves_by_fix: dict[str | None, Curves] = {}

    @property
    def tried(self) -> list[str]:
        """Return the fixes that the script has been rerun with, in that order."""
        return [fix for fix in self._curves_by_fix if fix]

    def rerun(self, fix: str | None) -> Curves:
        """Return the script's curves under a fix. A rerun that crashes or hangs counts as one that blew up."""
        if fix not in self._curves_by_fix:
            run = self._run_with_fix(fix)
            if run.ending == "interrupted":
                raise KeyboardInterrupt
            if run.observed and run.completed:
                self._curves_by_fix[fix] = run.observed["evidence"]["curves"]
            else:
                self._curves_by_fix[fix] = {**self._original, "train_loss": [math.inf]}
        return self._curves_by_fix[fix]

    def try_until_verified(self, fixes: Sequence[str]) -> None:
        """Rerun with each fix in turn, until one of them is verified. One that was tried earlier counts too."""
        for fix in fixes:
            if any(self.judge(tried).verified for tried in self.tried if tried in fixes):
                return
            self.rerun(fix)

    def judge(self, fix: str) -> Attempt:
        """Compare a fix's final loss with the better of the first run and an unchanged rerun."""
        before = final_loss(self._original)
        unchanged = final_loss(self.rerun(None))
        after = final_loss(self.rerun(fix))
        noise = abs(before - unchanged) if math.isfinite(before + unchanged) else 0.0
        to_beat = min(before, unchanged)
        if math.isinf(to_beat):  # any finite loss would beat that, so the fixed run must also have learned
            to_beat = self._original["constant_loss"] or self._original["first_loss"]
        needed_gain = max(NOISE_MULTIPLE * noise, MIN_GAIN * abs(to_beat))
        return Attempt(fix=fix, before=before, after=after, noise=noise, verified=to_beat - after > needed_gain)
