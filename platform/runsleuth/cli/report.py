"""The `report` command."""

from typing import Annotated

import typer

from runsleuth.cli.options import JsonFlag
from runsleuth.cli.output import Result, console, quoted, run_command
from runsleuth.collector import collector_paused


def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders that hold them.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    figures: Annotated[str | None, typer.Option(metavar="DIR", help="Also write each chart as SVG and CSV.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML report on runs and sweeps.

    It is one file that works offline, with a leaderboard, learning curves and the learner's statistics.
    """

    def work() -> Result:
        with collector_paused():
            from runsleuth.analysis.report.page import write_report

        return write_report(folders, out, figures)

    def show(result: Result) -> None:
        also = f", and its figures in {quoted(result['figures'])}" if result["figures"] else ""
        console().print(f"Wrote {quoted(result['report'])} with {len(result['charts'])} charts{also}")

    run_command(work, show, as_json)
