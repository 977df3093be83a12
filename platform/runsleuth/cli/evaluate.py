"""The `evaluate` command."""

from typing import Annotated

import typer

from runsleuth.cli.options import JsonFlag, Overrides
from runsleuth.cli.output import Result, console, print_scores, run_command


def evaluate(
    agent: Annotated[
        str, typer.Argument(help="A run folder, an exported policy, random, rules, oracle, or my_module:MyAgent.")
    ],
    split: Annotated[str | None, typer.Option(help="train, validation (the default), test or unseen.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: each case once, or as in training.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Play an agent on each case of a split. --set changes the env, as in --set inspections=2."""

    def work() -> Result:
        from runsleuth.debugger.catalog import BASELINE_NAMES, ENV_ID
        from runsleuth.launch.evaluation import evaluate_named

        changes = overrides or ()
        return evaluate_named(agent, split, episodes, seed, changes, default_env=ENV_ID, reserved_names=BASELINE_NAMES)

    def show(result: Result) -> None:
        if "split" in result:
            console().print(f"On the {result['split']} split:", style="bold")
        print_scores({agent: result})

    run_command(work, show, as_json)
