"""The `runsleuth bank` commands. They import their work only when they run, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from runsleuth.cli.options import JsonFlag
from runsleuth.cli.output import Result, console, print_table, run_command
from runsleuth.files import user_path

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Build or inspect the debugger env's data.\n\n"
    "A bank holds the env's cases: training runs with injected faults, and the measured effect of each fix.",
)

# The sizes of the built-in banks, by format. Each is a whole number of cycles through the faults and the splits.
DEFAULT_CASES = {1: 2530, 2: 4600}
FORMAT_HELP = "The bank's format: 1 (the default) for TrainingDebugger-v0, or 2 for v1."
DEFAULT_PAIR_CASES = 302
PAIRS_HELP = "With --format 2, build training workloads of one fault each, for the env's extra_cases."
PROGRESS_LINES = 20  # are printed in place of a bar when the output is not a terminal

BankFolder = Annotated[str | None, typer.Argument(metavar="[DIR]", help="A bank's folder. Default: the built-in bank.")]


@app.command()
def info(
    folder: BankFolder = None,
    bank_format: Annotated[int | None, typer.Option("--format", min=1, max=2, help=FORMAT_HELP)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a bank, and count its cases."""
    run_command(lambda: _summary(folder, bank_format), _show_summary, as_json)


@app.command()
def build(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The bank's folder. Give it again to resume an interrupted build.")
    ],
    cases: Annotated[
        int | None, typer.Option(min=1, help="How many to build. Default: as many as the built-in bank has.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed from which the cases are drawn.")] = 0,
    bank_format: Annotated[int, typer.Option("--format", min=1, max=2, help=FORMAT_HELP)] = 1,
    pairs: Annotated[bool, typer.Option("--pairs", help=PAIRS_HELP)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Inject faults into training runs, and measure every fix."""

    def work() -> Result:
        default_cases = DEFAULT_PAIR_CASES if pairs else DEFAULT_CASES[bank_format]
        _build_with_progress(user_path(out), cases or default_cases, seed, bank_format, pairs)
        return _summary(out, bank_format)

    run_command(work, _show_summary, as_json)


@app.command("log-slates")
def log_slates(
    out: Annotated[str, typer.Option(metavar="FILE", help="A new Parquet file.")],
    folder: BankFolder = None,
    as_json: JsonFlag = False,
) -> None:
    """Write training logs for the seq2slate algorithm.

    Each row is a slate of four fixes for one of the bank's broken cases, in random order.
    """

    def work() -> Result:
        from runsleuth.debugger.bank import slate_logs
        from runsleuth.debugger.bank.storage import load_bank

        path = user_path(out)
        rows = slate_logs.log_slates(load_bank(folder), path)
        return {"logs": str(path), "rows": rows}

    def show(result: Result) -> None:
        console().print(f"Wrote {result['rows']:,} slates to {out}")

    run_command(work, show, as_json)


def _build_with_progress(folder: Path, cases: int, seed: int, bank_format: int, pairs: bool) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    from runsleuth.debugger.cases.builder import BankBuild

    bank_build = BankBuild(folder, cases, seed, bank_format, pairs)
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


def _summary(location: str | None, bank_format: int | None) -> Result:
    from runsleuth.debugger.bank.storage import load_bank, load_state_bank, open_bank
    from runsleuth.debugger.bank.summary import summarize_bank

    if bank_format is None and location is not None:
        return summarize_bank(open_bank(location))
    return summarize_bank(load_state_bank(location) if bank_format == 2 else load_bank(location))


def _show_summary(summary: Result) -> None:
    output = console()
    megabytes = summary["bytes"] / 1e6
    output.print(f"{summary['path']}: {summary['cases']:,} cases, {megabytes:.1f} MB, seed {summary['seed']}")
    output.print(f"format {summary['format']}, sha256 {summary['sha256']}\n")

    rows = [[cause, *counts.values(), sum(counts.values())] for cause, counts in summary["causes"].items()]
    totals = ["all", *summary["splits"].values(), summary["cases"]]
    print_table(["cause", *summary["splits"], "all"], [*rows, totals])
    output.print()

    of_format = ("difficulties",) if summary["format"] == 1 else ("tasks", "faults")
    for name in ("code_bugs", "families", *of_format):
        counts = ", ".join(f"{value} ({count})" for value, count in summary[name].items())
        output.print(f"{name.replace('_', ' ')}: {counts}")
    output.print(f"with a harmless oddity: {summary['oddity_share']:.0%}")
    if summary["format"] == 2:
        output.print(f"workloads: {summary['workloads']:,}, of which {summary['adapted_share']:.0%} have LoRA adapters")
