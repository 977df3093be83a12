"""The entry point, and the list of commands."""

import io
import sys
from typing import Annotated

import typer

from runsleuth import __version__
from runsleuth.cli import bank
from runsleuth.cli.diagnose import diagnose
from runsleuth.cli.evaluate import evaluate
from runsleuth.cli.export import export
from runsleuth.cli.play import play
from runsleuth.cli.report import report
from runsleuth.cli.serve import serve
from runsleuth.cli.submit import submit
from runsleuth.cli.sweep import sweep
from runsleuth.cli.train import train
from runsleuth.collector import exit_without_collecting

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (train, sweep, submit, evaluate, play, report, export, diagnose, serve):
    app.command()(command)
app.add_typer(bank.app, name="bank")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"runsleuth {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run reinforcement learning experiments on Ray RLlib, and debug PyTorch training runs.

    The platform trains an agent on any Gymnasium env from one YAML file, on this machine or on a cluster: see train,
    sweep, submit, evaluate, play, report and export. diagnose says what went wrong in a run.

    The debugger finds what is wrong with a PyTorch training script: see diagnose. Its agent is trained on the
    platform, in an env of broken training runs: see bank and serve.

    \b
    To start:
      runsleuth train                     train the quickstart
      runsleuth train experiment.yaml     train your own experiment
      runsleuth diagnose train.py         debug your own script
    """


def main() -> None:
    """Run the command that the arguments name, and exit with its status."""
    exit_without_collecting()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a run
    try:
        sys.exit(app(prog_name="runsleuth", standalone_mode=False))
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors
            raise
        message = error.format_message()
        print(message if "Usage:" in message else f"error: {message}", file=sys.stderr)
        sys.exit(2)
