"""The `diagnose` command."""

import os
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from runsleuth.cli.output import JsonFlag, Result, console, run_command
from runsleuth.errors import InputError, WorkError

if TYPE_CHECKING:
    from runsleuth.diagnose.running import Run
    from runsleuth.diagnose.session import Outcome

EXITS = {"crashed": 1, "blocked": 1, "timeout": 1, "interrupted": 130}
MAYBE_BLOCKED = "If a write was denied there, that was runsleuth's weaker mode, and not the script's fault."


def _python_arguments(words: list[str], module: str | None) -> list[str]:
    if module:
        from importlib.machinery import PathFinder
        from importlib.util import find_spec

        top = module.partition(".")[0]
        if not (top.isidentifier() and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))):
            raise InputError(f'there is no module "{module}"')
        return ["-m", module, *words]
    if not words:
        raise InputError("name a script, or a module with -m")
    if not os.path.isfile(script := os.path.expanduser(words[0])):
        raise InputError(f"there is no script {words[0]}")
    if script.endswith(".ipynb"):
        raise InputError(f"{script} is a notebook. Put its training inside `with runsleuth.watch()` instead.")
    return [os.path.join(".", script) if script.startswith("-") else script, *words[1:]]


def _blocked(run: "Run") -> str:
    """Say that the sandbox stopped the script, and what to do about it."""
    advice = "Have the script save under its own folder by a relative path, or use runsleuth.watch()."
    if run.isolation and run.isolation.mode == "kernel":
        advice = "Have the script save to a new folder of your own, or use runsleuth.watch()."
    return f"runsleuth's sandbox stopped the script: {run.blocked_by}. {advice}"


def _notes(run: "Run", max_steps: int, timeout: float) -> list[str]:
    """Return the lines that say how the run went, which come before the diagnosis."""
    from runsleuth.diagnose.sandbox.isolation import name_some

    endings = {
        "step limit": f"Stopped at --max-steps {max_steps}. The rest of the script did not run.",
        "crashed": "The script crashed, as shown above. This is what was learned before that.",
        "blocked": f"{_blocked(run)} This is what was learned before that.",
        "timeout": f"Stopped after {timeout:g} seconds with no progress.",
        "interrupted": "Interrupted. This is what was learned so far.",
    }
    if run.maybe_blocked:
        endings["crashed"] = f"The script failed, as shown above. {MAYBE_BLOCKED} This is what was learned before that."
    notes = [run.isolation.describe()] if run.isolation else []
    if run.refused:
        notes.append(f"runsleuth refused writes to {name_some(run.refused)}.")
    if run.ending in endings:
        notes.append(endings[run.ending])
    if run.probe_failure:
        notes.append(f"runsleuth's probe missed part of the run, so the diagnosis may be wrong: {run.probe_failure}")
    if run.compiled:
        notes.append("torch.compile was switched off: the model ran eagerly.")
    return notes


def _why_no_diagnosis(run: "Run", timeout: float) -> BaseException:
    """Return the error for a run in which no training was seen."""
    if run.ending == "interrupted":
        return KeyboardInterrupt("It had not begun to train.")
    if run.ending == "blocked":
        return WorkError(_blocked(run))
    if run.probe_failure:
        return WorkError(f"runsleuth's probe failed, and so saw no training: {run.probe_failure}")
    if run.maybe_blocked:
        return WorkError(f"the script failed before its first backward pass, as shown above. {MAYBE_BLOCKED}")
    if run.ending == "crashed":
        return WorkError("the script crashed before its first backward pass, as shown above")
    if run.ending == "timeout":
        return InputError(f"the script made no backward pass in {timeout:g} seconds. Raise --timeout.")
    return InputError("the script ended without training: it made no backward pass in torch")


def _verdicts(outcome: "Outcome") -> list[str]:
    from runsleuth.diagnose.advice import ADVICE

    if outcome.attempts is None or outcome.diagnosis is None:
        return []
    lines = [
        f"{'Verified' if own.verified else 'Not verified'}: with {own.fix} the final training loss goes from "
        f"{own.before:.3g} to {own.after:.3g}. An unchanged rerun differs by {own.noise:.2g}."
        for own in outcome.attempts
    ]
    advice = ADVICE.get(outcome.diagnosis.detail or outcome.diagnosis.cause or "")
    return lines + ["Not verified: hooks cannot make the change above."] * bool(advice and not advice.fixes)


def diagnose(
    words: Annotated[list[str] | None, typer.Argument(metavar="SCRIPT [-- SCRIPT_ARGS]")] = None,
    module: Annotated[str | None, typer.Option("-m", metavar="MODULE", help="Run a module, as python -m does.")] = None,
    agent: Annotated[str | None, typer.Option(help="rules, or a trained agent. Default: the one that ships.")] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Optimizer steps after which to stop the script.")] = 3000,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds with no progress after which to stop it.")] = 300,
    verify: Annotated[bool, typer.Option("--verify", help="Rerun with fixes applied through hooks.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Really run a PyTorch training script under the probe, and say what is wrong with it."""
    text: list[str] = []

    def work() -> Result:
        arguments = _python_arguments(words or [], module)
        from runsleuth.diagnose import diagnosis, session
        from runsleuth.diagnose.advice import ADVICE
        from runsleuth.experiment.contest import consultant

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        chosen = consultant(agent) if agent else diagnosis.default_agent()
        outcome = session.diagnose(arguments, chosen, max_steps, timeout, verify, console().print)
        ending = "interrupted" if outcome.interrupted else outcome.run.ending
        if int(os.environ.get("RANK", 0)):  # under torchrun, rank 0 reports
            sys.exit(EXITS.get(ending, 0))
        found = outcome.diagnosis
        isolation = outcome.run.isolation
        if found is None or isolation is None:
            if isolation and isolation.mode == "python" and ending != "finished":
                print(isolation.describe(), file=sys.stderr)
            raise _why_no_diagnosis(outcome.run, timeout)
        text.extend([*_notes(outcome.run, max_steps, timeout), str(found)])
        if outcome.attempts:
            text.append("")
        text.extend(_verdicts(outcome))
        advised = getattr(ADVICE.get(found.detail or found.cause or ""), "fixes", ())
        result = {key: value for key, value in asdict(found).items() if key != "curves"}
        result |= {"ending": ending, "isolation": isolation.mode}
        if outcome.attempts is not None:
            result["verified"] = any(own.verified and own.fix in advised for own in outcome.attempts)
            result["reruns"] = list(map(asdict, outcome.attempts))
        return result

    run_command(
        work, lambda _: console().print("\n" + "\n".join(text)), as_json, lambda own: EXITS.get(own["ending"], 0)
    )
