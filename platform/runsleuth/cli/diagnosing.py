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
    from runsleuth.diagnose.session import Outcome

EXITS = {"crashed": 1, "timeout": 1, "interrupted": 130}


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


def _notes(outcome: "Outcome", max_steps: int, timeout: float) -> list[str]:
    endings = {
        "step limit": f"Stopped at --max-steps {max_steps}. The rest of the script did not run.",
        "crashed": "The script crashed, as shown above. This is what was learned before that.",
        "timeout": f"Stopped after {timeout:g} seconds with no progress.",
        "interrupted": "Interrupted. This is what was learned so far.",
    }
    notes = [endings[outcome.run.ending]] if outcome.run.ending in endings else []
    return notes + ["torch.compile was switched off: the model ran eagerly."] * outcome.run.compiled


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
        if (found := outcome.diagnosis) is None:
            raise {
                "interrupted": KeyboardInterrupt("It had not begun to train."),
                "crashed": WorkError("the script crashed before its first backward pass, as shown above"),
                "timeout": InputError(f"the script made no backward pass in {timeout:g} seconds. Raise --timeout."),
            }.get(ending, InputError("the script ended without training: it made no backward pass in torch"))
        text.extend(
            [*_notes(outcome, max_steps, timeout), str(found), *[""] * bool(outcome.attempts), *_verdicts(outcome)]
        )
        advised = getattr(ADVICE.get(found.detail or found.cause or ""), "fixes", ())
        result = {key: value for key, value in asdict(found).items() if key != "curves"} | {"ending": ending}
        if outcome.attempts is not None:
            result["verified"] = any(own.verified and own.fix in advised for own in outcome.attempts)
            result["reruns"] = list(map(asdict, outcome.attempts))
        return result

    run_command(
        work, lambda _: console().print("\n" + "\n".join(text)), as_json, lambda own: EXITS.get(own["ending"], 0)
    )
