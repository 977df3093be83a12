"""Tries fixes in rounds, since fixing a script's defects may reveal a fault that they hid."""

from collections.abc import Sequence
from dataclasses import dataclass

from runsleuth.debugger.diagnose.checks.check import Check
from runsleuth.debugger.diagnose.verifier import Fixes, Verifier, one_fix_each, plan_attempts

MAX_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    """The faults that a script shows once the fixes of the earlier rounds are applied."""

    earlier_fixes: Fixes
    faults: Sequence[Check]

    @property
    def plan(self) -> list[Fixes]:
        """Return the sets of fixes to try, in order."""
        return [self.earlier_fixes + fixes for fixes in plan_attempts(self.faults)]


def repair_in_rounds(verifier: Verifier, faults: Sequence[Check]) -> list[Round]:
    """Try the fixes of these faults, and then of those that they hid, until the run is cured. Return the rounds."""
    rounds = [Round((), faults)]
    while not verifier.try_until_verified(rounds[-1].plan) and len(rounds) < MAX_ROUNDS:
        following = _next_round(verifier, rounds)
        if following is None:
            break
        rounds.append(following)
    return rounds


def _next_round(verifier: Verifier, rounds: Sequence[Round]) -> Round | None:
    """Diagnose the rerun in which every fault so far is fixed, and return the next round if it shows new faults.

    No round follows an inferred cause: no check can confirm that it is gone, and its fix may have caused the new signs.
    """
    latest = rounds[-1]
    faults = [check for check in latest.faults if not check.is_minor]
    if not faults or not all(check.basis == "observed" and check.fixes for check in faults):
        return None
    fixes = latest.earlier_fixes + one_fix_each(faults)
    if fixes not in verifier.tried:
        return None
    attempt = verifier.judge(fixes)
    known = {check for each in rounds for check in each.faults}
    if attempt.failure or known.intersection(attempt.defects):
        return None
    hidden = [check for check in verifier.faults_under(fixes) if check not in known]
    return Round(fixes, hidden) if hidden else None
