"""These are the `runsleuth bank` commands. They import their work only when they run, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from runsleuth.cli.options import JsonFlag
from runsleuth.cli.output import Result, console, print_table, run_command
from runsleuth.debugger.catalog import SPLITS
from runsleuth.files import user_path

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Build and describe banks of cases.")

DEFAULT_CASES = 2530  # the shipped bank's size, which is ten full turns through the causes and the splits
PROGRESS_LINES = 20  # are printed in place of a bar when the output is not a terminal

BankFolder = Annotated[str | None, typer.Argument(metavar="[DIR]", help="Default: the bank that ships.")]


@app.command()
def info(folder: BankFolder = None, as_json: JsonFlag = False) -> None:
    """Check a bank, and count its cases."""
    run_command(lambda: _summary(folder), _show_summary, as_json)


@app.command()
def build(
    out: Annotated[str, typer.Option(metavar="DIR", help="Give the same folder again to go on after an interruption.")],
    cases: Annotated[int, typer.Option(min=1)] = DEFAULT_CASES,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Inject faults into real training runs, and measure every fix."""

    def work() -> Result:
        _build_with_progress(user_path(out), cases, seed)
        return _summary(out)

    run_command(work, _show_summary, as_json)


@app.command("log-slates")
def log_slates(
    out: Annotated[str, typer.Option(metavar="FILE", help="A new Parquet file.")],
    folder: BankFolder = None,
    as_json: JsonFlag = False,
) -> None:
    """Write logs for seq2slate: slates of four fixes for a broken case, in random order."""

    def work() -> Result:
        from runsleuth.debugger.bank import slate_logs
        from runsleuth.debugger.bank.storage import load_bank

        path = user_path(out)
        rows = slate_logs.log_slates(load_bank(folder), path)
        return {"logs": str(path), "rows": rows}

    def show(result: Result) -> None:
        console().print(f"Wrote {result['rows']:,} slates to {out}")

    run_command(work, show, as_json)


def _build_with_progress(folder: Path, cases: int, seed: int) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    from runsleuth.debugger.cases.builder import BankBuild

    bank_build = BankBuild(folder, cases, seed)
    output = console()
    missing = len(bank_build.missing())
    done = cases - missing
    if done:
        output.print(f"Measuring {missing:,} cases; {done:,} are already there.")
    else:
        output.print(f"Measuring {missing:,} cases.")

    cases_per_line = max(cases // PROGRESS_LINES, 1)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=output, disable=not output.is_terminal, speed_estimate_period=300) as progress:
        task = progress.add_task("cases", total=cases, completed=done)
        for _ in bank_build.measure():
            done += 1
            progress.advance(task)
            if not output.is_terminal and done % cases_per_line == 0:
                output.print(f"{done:,} of {cases:,} cases")
    bank_build.finish()


def _summary(location: str | None) -> Result:
    from runsleuth.debugger.bank.storage import load_bank
    from runsleuth.debugger.bank.summary import summarize_bank

    return summarize_bank(load_bank(location))


def _show_summary(summary: Result) -> None:
    output = console()
    megabytes = summary["bytes"] / 1e6
    output.print(f"{summary['path']}: {summary['cases']:,} cases, {megabytes:.1f} MB, seed {summary['seed']}")
    output.print(f"sha256 {summary['sha256']}\n")

    rows = [[cause, *counts.values(), sum(counts.values())] for cause, counts in summary["causes"].items()]
    totals = ["all", *summary["splits"].values(), summary["cases"]]
    print_table(["cause", *SPLITS, "all"], [*rows, totals])
    output.print()

    for name in ("code_bugs", "families", "difficulties"):
        counts = ", ".join(f"{value} ({count})" for value, count in summary[name].items())
        output.print(f"{name.replace('_', ' ')}: {counts}")
    output.print(f"with a harmless oddity: {summary['oddity_share']:.0%}")
