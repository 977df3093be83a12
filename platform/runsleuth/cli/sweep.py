"""The `sweep` command."""

import math
from collections.abc import Sequence
from typing import Annotated

import typer

from runsleuth.cli.findings import print_findings
from runsleuth.cli.options import Address, AllowChanged, JsonFlag, Out, Overrides, Resume
from runsleuth.cli.output import Result, console, print_table, quoted, run_command
from runsleuth.collector import collector_paused

LEADERBOARD_ROWS = 20


def _print_leaderboard(board: Sequence[Result], metric: str, mode: str, statuses: Sequence[str]) -> None:
    from runsleuth.analysis.labels import metric_text

    say = console().print
    order = ", lowest first" if mode == "min" else ""
    say(f"{metric} at {board[0]['env_steps']:,} env steps, interquartile mean over seeds{order}:", style="bold")
    rows = [
        [
            row["setting"],
            "" if math.isnan(row["iqm"]) else metric_text(row["iqm"], metric),
            "" if math.isnan(row["low"]) else " to ".join(metric_text(row[end], metric) for end in ("low", "high")),
            *(row[count] for count in ("seeds", *statuses)),
        ]
        for row in board[:LEADERBOARD_ROWS]
    ]
    print_table(["setting", "score", "95% interval", "seeds", *statuses], rows)
    if len(board) > LEADERBOARD_ROWS:
        say(f"and {len(board) - LEADERBOARD_ROWS} more")
    if math.isnan(board[0]["low"]):
        say("An interval needs 5 seeds. Without one, the order may be luck.")


def print_standings(result: Result) -> None:
    """Print a sweep's leaderboards, its failures, its findings and where its winners are."""
    say = console().print
    statuses = [status for status in ("stopped", "failed") if result["trials"].get(status)]
    has_several_envs = len({row["env"] for row in result["leaderboard"]}) > 1
    conclusions = []
    for env, file in result["winners"].items():
        board = [row for row in result["leaderboard"] if row["env"] == env]
        say(f"\nOn {env}" if has_several_envs else "", style="bold")
        _print_leaderboard(board, result["metric"], result["mode"], statuses)
        tied = sum(row["iqm"] == board[0]["iqm"] for row in board)
        winner = f"first of {tied} tied settings" if tied > 1 else "winner"
        where = f" on {env}" if has_several_envs else ""
        conclusions.append(f"The {winner}{where} is in {quoted(file)}")
    for name, error in result["failures"].items():
        say(f"{name}: {error}".replace(" in error.txt", f" in {quoted(result['sweep'])}/{name}/error.txt"))
    print_findings(result)
    say("\n" + "\n".join(conclusions))


def sweep(
    file: Annotated[str, typer.Argument(help="An experiment's YAML file, with a sweep section.")],
    out: Out = None,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = False,
    allow_changed: AllowChanged = False,
    as_json: JsonFlag = False,
) -> None:
    """Search over hyperparameters and seeds, on Ray Tune.

    Each setting of the file's sweep is trained with each seed, and the settings are ranked on a leaderboard.
    """

    def work() -> Result:
        with collector_paused():
            from runsleuth.cli.progress import SweepReport
            from runsleuth.launch.sweep.study import sweep

        return sweep(
            file,
            SweepReport(),
            out=out,
            overrides=overrides or (),
            resume=resume,
            allow_changed=allow_changed,
            address=address,
        )

    run_command(work, print_standings, as_json)
