"""One diagnosis of a script, from its first run to the last rerun."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runsleuth.agents.evaluation import Agent
from runsleuth.diagnose.advice import ADVICE
from runsleuth.diagnose.consulting import consult
from runsleuth.diagnose.diagnosis import Diagnosis, conclude
from runsleuth.diagnose.running import Run, run_script
from runsleuth.diagnose.verifying import RESTARTS, Attempt, Verifier

SEED = 0  # of a script that sets none, where reruns must be alike
HOOKED = {"add_callback", *(fix for advice in ADVICE.values() for fix in advice.fixes)}


@dataclass(frozen=True)
class Outcome:
    run: Run
    diagnosis: Diagnosis | None
    attempts: list[Attempt] | None = None  # None unless it was verified
    interrupted: bool = False


def diagnose(
    arguments: Sequence[str], agent: Agent, max_steps: int, timeout: float, verify: bool, say: Callable[[str], None]
) -> Outcome:
    run = run_script(arguments, max_steps, timeout, SEED if verify else None)
    if (observed := run.observed) is None:
        return Outcome(run, None)
    first = conclude(observed, consult(agent, observed["evidence"]))
    if not verify or run.ending not in ("finished", "step limit"):
        return Outcome(run, first)

    def rerun(fix: str | None) -> Run:
        say(f"Rerunning with {fix}" if fix else "Rerunning unchanged, to measure the noise")
        return run_script(arguments, max_steps, timeout, SEED, fix, quiet=True)

    verifier = Verifier(observed["evidence"]["curves"], rerun)
    try:
        second = conclude(observed, consult(agent, observed["evidence"], RESTARTS, HOOKED, verifier.rerun))
        diagnosis = second if second.cause else first
        advice = ADVICE.get(diagnosis.detail or diagnosis.cause or "")
        for fix in advice.fixes if advice else ():  # the advice is tested, whatever the agent chose to try
            if any(verifier.judge(done).verified for done in verifier.tried if advice and done in advice.fixes):
                break
            verifier.rerun(fix)
        return Outcome(run, diagnosis, [verifier.judge(fix) for fix in verifier.tried])
    except KeyboardInterrupt:
        return Outcome(run, first, interrupted=True)
