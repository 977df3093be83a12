"""The `train` command."""

from typing import Annotated

import typer

from runsleuth.cli.findings import print_findings
from runsleuth.cli.options import Address, AllowChanged, JsonFlag, Out, Overrides, Resume
from runsleuth.cli.output import Result, console, print_scores, quoted, run_command
from runsleuth.collector import collector_paused


def print_evaluation(result: Result) -> None:
    """Print a run's last scores beside its baselines', if it has any, and its findings."""
    if result["evaluation"]:
        where = f"{result['split']} split" if result["split"] else "evaluation env"
        console().print(f"\nOn the {where}:", style="bold")
        print_scores(result["evaluation"])
    print_findings(result, name_runs=False)


def train(
    file: Annotated[str | None, typer.Argument(help="An experiment's YAML file. Default: the quickstart.")] = None,
    out: Out = None,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = False,
    allow_changed: AllowChanged = False,
    as_json: JsonFlag = False,
) -> None:
    """Train an agent from an experiment file.

    Results and checkpoints go into a run folder, and at the end the agent is compared with the env's baselines.
    Without a file, the quickstart trains an agent on the debugger env.
    """

    def work() -> Result:
        with collector_paused():
            from runsleuth.cli.progress import TrainingReport
            from runsleuth.launch.run import train

        return train(
            file,
            TrainingReport(),
            out=out,
            overrides=overrides or (),
            resume=resume,
            allow_changed=allow_changed,
            address=address,
        )

    def show(result: Result) -> None:
        print_evaluation(result)
        advice = "To evaluate it again" if result["evaluation"] else "The evaluation was cut off. To run it"
        console().print(f"\n{advice}: runsleuth evaluate {quoted(result['run'])}")

    run_command(work, show, as_json)
