"""The commands that read what was trained: `evaluate`, `report` and `export`."""

from typing import Annotated

import typer

from runsleuth.cli.output import JsonFlag, Overrides, Result, console, print_scores, quoted, run_command


def evaluate(
    agent: Annotated[
        str, typer.Argument(help="A run folder, an exported policy, random, rules, oracle, or my_module:MyAgent.")
    ],
    split: Annotated[str | None, typer.Option(help="train, validation (the default), test or unseen.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: each case once, or as in training.")] = None,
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


def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders that hold them.")],
    out: Annotated[str, typer.Option(metavar="FILE.html")],
    figures: Annotated[str | None, typer.Option(metavar="DIR", help="Also write each chart as SVG and CSV.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page about some runs, which works offline."""

    def work() -> Result:
        from runsleuth.analysis.report.page import write_report

        return write_report(folders, out, figures)

    def show(result: Result) -> None:
        also = f", and its figures in {quoted(result['figures'])}" if result["figures"] else ""
        console().print(f"Wrote {quoted(result['report'])} with {len(result['charts'])} charts{also}")

    run_command(work, show, as_json)


def export(
    run: Annotated[str, typer.Argument(help="A run folder, for its latest checkpoint, or a checkpoint's folder.")],
    out: Annotated[str, typer.Option(metavar="POLICY", help="A new folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a run's policy as safetensors and JSON, for runsleuth.load_policy."""

    def work() -> Result:
        from runsleuth.experiment import contest

        return contest.export(run, out)

    def show(result: Result) -> None:
        console().print(f"Wrote the policy after {result['env_steps']:,} env steps to {quoted(result['policy'])}")

    run_command(work, show, as_json)
