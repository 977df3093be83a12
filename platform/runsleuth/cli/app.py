"""The commands `train` and `evaluate`, and the entry point."""

import io
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from runsleuth import __version__
from runsleuth.cli import bank
from runsleuth.cli.output import JsonFlag, Result, console, print_scores, run_command
from runsleuth.files import user_path

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(bank.app, name="bank")

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"runsleuth {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train agents on Ray RLlib that debug broken PyTorch training runs."""


@app.command()
def train(
    file: Annotated[str | None, typer.Argument(help="An experiment file. Without one, the quickstart.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")] = None,
    overrides: Overrides = None,
    address: Annotated[str | None, typer.Option(metavar="ADDR", help="A running Ray cluster to use.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an agent, and compare it with the baselines."""

    def work() -> Result:
        from runsleuth.cli.progress import TrainingReport
        from runsleuth.experiment.loading import load_experiment
        from runsleuth.experiment.preflight import preflight
        from runsleuth.runs.folder import claimed, unused_folder

        experiment = load_experiment(file, overrides or ())
        facts = preflight(experiment)
        folder = unused_folder(user_path("runs"), experiment.name) if out is None else user_path(out)
        with claimed(folder):
            from runsleuth.experiment import launch  # Ray and torch take seconds to import, so the checks come first

            return launch.train(experiment, facts, folder, address, TrainingReport())

    def show(result: Result) -> None:
        from runsleuth.cli.progress import shown_path

        where = f"{result['split']} split" if result["split"] else "evaluation env"
        console().print(f"\nOn the {where}:", style="bold")
        print_scores(result["evaluation"])
        console().print(f"\nTo evaluate it again: runsleuth evaluate {shlex.quote(shown_path(Path(result['run'])))}")

    run_command(work, show, as_json)


@app.command()
def evaluate(
    agent: Annotated[str, typer.Argument(help="A run folder, random, rules, oracle, or my_module:MyAgent.")],
    split: Annotated[str | None, typer.Option(help="train, validation (the default), test or unseen.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: each case once, or 20 on another env.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Play an agent on each case of a split. --set changes the env, as in --set inspections=2."""

    def work() -> Result:
        from runsleuth.experiment.contest import evaluate_named

        return evaluate_named(agent, split, episodes, seed, overrides or ())

    def show(result: Result) -> None:
        if "split" in result:
            console().print(f"On the {result['split']} split:", style="bold")
        print_scores({agent: result})

    run_command(work, show, as_json)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a run
    app(prog_name="runsleuth")
