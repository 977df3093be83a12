"""Carries out one diagnosis of a script, from its first run to the last rerun."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runsleuth.debugger.catalog import CLIP_FIX
from runsleuth.debugger.diagnose.checks.table import CHECKS
from runsleuth.debugger.diagnose.consultation import consult
from runsleuth.debugger.diagnose.diagnosis import Diagnosis, conclude
from runsleuth.debugger.diagnose.script_run import Run, run_script
from runsleuth.debugger.diagnose.verifier import Attempt, Verifier
from runsleuth.environments.offer import Agent

SEED = 0  # for a script that sets none, where reruns must be alike
RESTARTS = 3  # that the agent may ask for
# These are the keys of `HOOK_FIXES`. Importing that table would load torch, which the command itself does not need.
FIXES_BY_HOOKS = {CLIP_FIX, *(fix for check in CHECKS for fix in check.fixes)}


@dataclass(frozen=True)
class SessionResult:
    """This holds a script's first run, its diagnosis, and the fixes that were tried on it."""

    run: Run
    diagnosis: Diagnosis | None  # None if no training was seen
    attempts: list[Attempt] | None = None  # None unless verification ran to its end
    interrupted: bool = False  # during verification


def diagnose(
    arguments: Sequence[str], agent: Agent, *, max_steps: int, timeout: float, verify: bool, say: Callable[[str], None]
) -> SessionResult:
    """Run a script and diagnose it. With `verify`, rerun it with fixes, and announce each rerun through `say`."""
    run = run_script(arguments, max_steps, timeout, seed=SEED if verify else None)
    observed = run.observed
    if observed is None:
        return SessionResult(run, diagnosis=None)
    evidence = observed["evidence"]
    finished = run.ending == "finished"
    first_diagnosis = conclude(observed, consult(agent, evidence), finished=finished)
    if not verify or not run.completed:
        return SessionResult(run, first_diagnosis)

    def rerun(fix: str | None) -> Run:
        say(f"Rerunning with {fix}" if fix else "Rerunning unchanged, to measure the noise")
        return run_script(arguments, max_steps, timeout, seed=SEED, fix=fix, quiet=True)

    verifier = Verifier(evidence["curves"], rerun)
    try:
        cause = consult(agent, evidence, restarts=RESTARTS, fixes=FIXES_BY_HOOKS, rerun=verifier.rerun)
        second_diagnosis = conclude(observed, cause, finished=finished)
        diagnosis = second_diagnosis if second_diagnosis.cause else first_diagnosis
        verifier.try_until_verified(diagnosis.advised_fixes)  # whatever the agent chose to try
        return SessionResult(run, diagnosis, attempts=[verifier.judge(fix) for fix in verifier.tried])
    except KeyboardInterrupt:
        return SessionResult(run, first_diagnosis, interrupted=True)
