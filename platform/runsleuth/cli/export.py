"""The `export` command."""

from typing import Annotated

import typer

from runsleuth.cli.options import JsonFlag
from runsleuth.cli.output import Result, console, quoted, run_command


def export(
    run: Annotated[str, typer.Argument(help="A run folder, for its latest checkpoint, or a checkpoint's folder.")],
    out: Annotated[str, typer.Option(metavar="POLICY", help="A new folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a run's policy as safetensors and JSON, for runsleuth.load_policy."""

    def work() -> Result:
        from runsleuth.agents.trained import export

        return export(run, out)

    def show(result: Result) -> None:
        console().print(f"Wrote the policy after {result['env_steps']:,} env steps to {quoted(result['policy'])}")

    run_command(work, show, as_json)
