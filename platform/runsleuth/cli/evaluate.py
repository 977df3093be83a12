"""The `evaluate` command."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from runsleuth.cli.options import AGENT_HELP, CheckpointChoice, EnvOverrides, EpisodeSeed, JsonFlag
from runsleuth.cli.output import Result, console, interval, print_scores, print_wide_table, run_command
from runsleuth.collector import collector_paused

COMPARED_HEADINGS = {"episode_return": "return", "success_rate": "success"}


def evaluate(
    agents: Annotated[list[str], typer.Argument(metavar="AGENT...", help=AGENT_HELP)],
    split: Annotated[
        str | None, typer.Option(help="The debugger env's split: train, validation (the default), test or unseen.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, help="How many to play. Default: each of the env's fixed cases, or as in training."),
    ] = None,
    seed: EpisodeSeed = 0,
    checkpoint: CheckpointChoice = None,
    overrides: EnvOverrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Score an agent, or rank several on the same episodes.

    A run is played on its own env. --set changes the env, as in --set env.id=CartPole-v1, or on the debugger env
    --set inspections=2.
    """

    def work() -> Result:
        with collector_paused():
            from runsleuth.cli.evaluation import evaluate_agents

        return evaluate_agents(agents, split, episodes, seed, overrides or (), checkpoint)

    run_command(work, _show, as_json)


def _show(result: Result) -> None:
    places = [f"the {result['split']} split"] if "split" in result else []
    if "env" in result:  # Several agents share one env, which may not be the one that each was trained on.
        places.append(result["env"])
    if places:
        inside = ", inside the wrappers in which the agents differ" if "unshared_wrappers" in result else ""
        console().print(f"On {' of '.join(places)}{inside}:", style="bold")
    rows = result.get("agents", [result])
    print_scores({row["agent"]: row for row in rows})
    _print_differences(rows)
    _print_components(rows)


def _print_components(rows: Sequence[Mapping[str, Any]]) -> None:
    prefix = "reward_components/"
    columns = dict.fromkeys(name for row in rows for name in row if name.startswith(prefix))
    if columns:
        console().print("\nThe return's components:", style="bold")
        table = [[name.removeprefix(prefix), *(row.get(name, "") for row in rows)] for name in columns]
        print_wide_table(["", *(row["agent"] for row in rows)], table)


def _with_interval(difference: Mapping[str, float]) -> str:
    """Write a mean and its interval in one cell, so that a narrow terminal cannot separate them."""
    return f"{difference['mean']:+.3f} ({interval(difference['low'], difference['high']) or 'none'})"


def _print_differences(rows: Sequence[Mapping[str, Any]]) -> None:
    best, *others = rows
    others = [row for row in others if "episode_return" in row["against_best"]]  # only finite returns compare
    if not others:
        return
    scores = [score for score in others[0]["against_best"] if all(score in row["against_best"] for row in others)]
    heading = [f"{COMPARED_HEADINGS.get(score, score)} (95% interval)" for score in scores]
    table = [[row["agent"], *(_with_interval(row["against_best"][score]) for score in scores)] for row in others]
    console().print(f"\nAgainst {best['agent']}, on the same episodes:", style="bold")
    print_wide_table(["", *heading], table)
