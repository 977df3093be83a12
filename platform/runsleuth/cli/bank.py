"""The `bank` commands."""

from typing import Annotated

import typer

from runsleuth.catalog import SPLITS
from runsleuth.cli.output import JsonFlag, Result, console, print_table, run_command
from runsleuth.files import user_path

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Build and describe banks of cases.")

DEFAULT_CASES = 2530  # the shipped bank's: ten full turns through the causes and the splits


def _summary(location: str | None) -> Result:
    from runsleuth.env.bank import load_bank
    from runsleuth.env.summary import summarize_bank

    return summarize_bank(load_bank(location))


def _show(summary: Result) -> None:
    say = console().print
    say(f"{summary['path']}: {summary['cases']:,} cases, {summary['bytes'] / 1e6:.1f} MB, seed {summary['seed']}")
    say(f"sha256 {summary['sha256']}\n")
    rows = [[cause, *counts.values(), sum(counts.values())] for cause, counts in summary["causes"].items()]
    print_table(["cause", *SPLITS, "all"], [*rows, ["all", *summary["splits"].values(), summary["cases"]]])
    say()
    for name in ("code_bugs", "families", "difficulties"):
        say(f"{name.replace('_', ' ')}: " + ", ".join(f"{key} ({count})" for key, count in summary[name].items()))
    say(f"with a harmless oddity: {summary['oddity_share']:.0%}")


@app.command()
def info(
    folder: Annotated[str | None, typer.Argument(metavar="[DIR]", help="Default: the bank that ships.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a bank, and count its cases."""
    run_command(lambda: _summary(folder), _show, as_json)


@app.command()
def build(
    out: Annotated[str, typer.Option(metavar="DIR", help="Give the same folder again to go on after an interruption.")],
    cases: Annotated[int, typer.Option(min=1)] = DEFAULT_CASES,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Inject faults into real training runs, and measure every fix."""

    def work() -> Result:
        from rich.progress import MofNCompleteColumn, Progress

        from runsleuth.cases.builder import BankBuild

        building, output = BankBuild(user_path(out), cases, seed), console()
        done = cases - len(building.missing())
        output.print(f"Measuring {cases - done:,} cases" + (f"; {done:,} are already there." if done else "."))
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=output, disable=not output.is_terminal, speed_estimate_period=300) as progress:
            task = progress.add_task("cases", total=cases, completed=done)
            for count, _ in enumerate(building.measure(), start=done + 1):
                progress.advance(task)
                if not output.is_terminal and count % max(cases // 20, 1) == 0:
                    output.print(f"{count:,} of {cases:,} cases")
        building.finish()
        return _summary(out)

    run_command(work, _show, as_json)


@app.command("log-slates")
def log_slates(
    out: Annotated[str, typer.Option(metavar="FILE", help="A new Parquet file.")],
    folder: Annotated[str | None, typer.Argument(metavar="[DIR]", help="Default: the bank that ships.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write logs for seq2slate: slates of four fixes for a broken case, in random order."""

    def work() -> Result:
        from runsleuth.env.bank import load_bank
        from runsleuth.slates import from_bank

        return {"logs": str(user_path(out)), "rows": from_bank.log_slates(load_bank(folder), user_path(out))}

    run_command(work, lambda result: console().print(f"Wrote {result['rows']:,} slates to {out}"), as_json)
