"""Prints the findings on runs: for `diagnose RUN`, and at the end of `train` and `sweep`."""

import typer

from runsleuth.cli.output import Result, console, run_command
from runsleuth.collector import collector_paused
from runsleuth.errors import InputError

NAMED_RUNS = 10  # of those that share a finding
NO_FINDINGS = (
    "No findings. Most checks need 8 iterations in which episodes ended, and a lack of progress counts only once a run "
    "is half done."
)


def print_findings(result: Result, *, name_runs: bool = True) -> None:
    """Print a result's findings. Of those that are alike, the first is printed and the others' runs are named."""
    from runsleuth.analysis.findings.diagnosis import grouped

    for first, *others in grouped(result["findings"]):
        where = f" in {first['run']}" if name_runs else ""
        console().print(f"\n{first['kind']}{where}, at {first['env_steps']:,} env steps:", style="bold")
        console().print(first["message"])
        if others:
            rest = f", and {len(others) - NAMED_RUNS} more" if len(others) > NAMED_RUNS else ""
            console().print(f"Likewise in {', '.join(other['run'] for other in others[:NAMED_RUNS])}{rest}.")


def diagnose_runs(context: typer.Context, words: list[str], as_json: bool) -> None:
    """Do the work of `diagnose` where its first word names a run, a sweep or a folder of them."""

    def work() -> Result:
        with collector_paused():
            from runsleuth.analysis.findings.diagnosis import diagnose

        for option in context.command.params:
            source = context.get_parameter_source(str(option.name))
            if option.name not in ("words", "as_json") and source and source.name == "COMMANDLINE":
                raise InputError(f"{option.opts[0]} applies only to a script, and {words[0]} is a folder")
        if len(words) > 1:
            raise InputError(f'"{words[1]}" is one argument too many. Name one run, or a folder that holds several.')
        return diagnose(words[0])

    def show(result: Result) -> None:
        print_findings(result)
        if not result["findings"]:
            console().print(NO_FINDINGS)

    run_command(work, show, as_json)
