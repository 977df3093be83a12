"""The entry point, and the list of commands."""

import io
import sys
from typing import Annotated

import typer

from runsleuth import __version__
from runsleuth.cli import bank, diagnosing, launching, results

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    launching.train,
    launching.sweep,
    launching.submit,
    results.evaluate,
    results.report,
    results.export,
    diagnosing.diagnose,
):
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
    """Train agents on Ray RLlib that debug broken PyTorch training runs."""


def main() -> None:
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
