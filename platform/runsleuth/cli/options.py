"""The options that several commands share."""

from typing import Annotated

import typer

AGENT_HELP = (
    "A run folder, an exported policy, my_module:MyAgent, random, or a baseline that the env offers. "
    "The debugger env offers rules and oracle, tutor on v1, and also takes llm:MODEL."
)

Out = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Where to write: a folder or s3://bucket/prefix. Default: a new folder in runs/."),
]
CheckpointChoice = Annotated[
    str | None, typer.Option(metavar="best|last|N", help="Which of a run's checkpoints to take. Default: last.")
]
EpisodeSeed = Annotated[int, typer.Option(min=0, help="The random seed of the episodes.")]
Address = Annotated[str | None, typer.Option(metavar="ADDR", help="The address of a running Ray cluster to use.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoints in --out.")]
AllowChanged = Annotated[
    bool, typer.Option("--allow-changed", help="Resume although the env's code, data or settings have changed.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and all else on stderr.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in training.lr=1e-3. Repeatable."),
]
EnvOverrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting of the env. Repeatable.")
]
