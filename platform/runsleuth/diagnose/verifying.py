"""Reruns a script with a fix applied through hooks, and judges whether the gain is more than noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runsleuth.diagnose.running import Run
from runsleuth.evidence.records import Curves

RESTARTS = 3
NOISE_MULTIPLE = 2
LEAST_GAIN = 0.1  # of the loss: a seeded script reruns with no noise at all, and any change would pass


@dataclass(frozen=True)
class Attempt:
    fix: str
    before: float
    after: float
    noise: float
    verified: bool


def final_loss(curves: Curves) -> float:
    """The training loss over the last quarter of the run. One that blew up is infinite."""
    tail = np.array(curves["train_loss"][-max(len(curves["train_loss"]) // 4, 1) :])
    return float(tail.mean()) if np.isfinite(tail).all() else math.inf


class Verifier:
    def __init__(self, original: Curves, run: Callable[[str | None], Run]) -> None:
        self._original, self._run = original, run
        self._curves: dict[str | None, Curves] = {}

    def rerun(self, fix: str | None) -> Curves:
        """A rerun that crashes or hangs counts as one that blew up."""
        if fix not in self._curves:
            if (run := self._run(fix)).ending == "interrupted":
                raise KeyboardInterrupt
            whole = run.observed and run.ending in ("finished", "step limit")
            self._curves[fix] = (
                run.observed["evidence"]["curves"]
                if run.observed and whole
                else {**self._original, "train_loss": [math.inf]}
            )
        return self._curves[fix]

    @property
    def tried(self) -> list[str]:
        return [fix for fix in self._curves if fix]

    def judge(self, fix: str) -> Attempt:
        before, again, after = map(final_loss, (self._original, self.rerun(None), self.rerun(fix)))
        noise, best = abs(before - again) if math.isfinite(before + again) else 0.0, min(before, again)
        if math.isinf(best):  # any finite loss would beat that, so it must also have learned
            best = self._original["constant_loss"] or self._original["first_loss"]
        return Attempt(fix, before, after, noise, best - after > max(NOISE_MULTIPLE * noise, LEAST_GAIN * abs(best)))
