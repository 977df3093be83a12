"""The three public functions. Each does what its command does, and returns or raises where that would exit."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from runsleuth.api.arguments import Overrides, assignments, experiment_source, path_text, whole_number
from runsleuth.api.process_state import preserving_process_state
from runsleuth.cli.progress import SweepReport, TrainingReport
from runsleuth.cli.sweep import print_standings
from runsleuth.cli.train import print_evaluation
from runsleuth.envs.offer import Agent
from runsleuth.errors import InputError, WorkError
from runsleuth.launch import run
from runsleuth.launch.sweep import study
from runsleuth.redaction import redacted_message
from runsleuth.runs.storage import Location

PathLike = str | os.PathLike[str]
ARGUMENT_OF_FLAG = {
    "--resume": "resume=True",
    "--allow-changed": "allow_changed=True",
    "--out": "out",
    "--set": "the override",
    "--split": "split",
    "--checkpoint": "checkpoint",
}
FLAG = re.compile(rf"(?<!\S)({'|'.join(ARGUMENT_OF_FLAG)})(?![\w-])")
_given_agent: ContextVar[Agent] = ContextVar("given_agent")


@contextmanager
def _as_a_function(*libraries: str) -> Iterator[None]:
    """Preserve the caller's process state, and replace command-line flags in errors by the arguments' names."""
    try:
        with preserving_process_state(*libraries):
            yield
    except (InputError, WorkError, KeyboardInterrupt) as error:
        error.args = (FLAG.sub(lambda flag: ARGUMENT_OF_FLAG[flag[0]], redacted_message(str(error))),)
        raise


def _folder(location: str) -> Path | str:
    """Return a local folder as a `Path`, and an S3 prefix as text, since `Path` would turn s3:// into s3:/."""
    return location if Location(location).remote else Path(location)


def train(
    experiment: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    overrides: Overrides = None,
    resume: bool = False,
    allow_changed: bool = False,
) -> Path | str:
    """Train an experiment, which is a file or a dict, and return its run folder: a `Path`, or text for s3://.

    `overrides` maps dotted keys to values, or lists KEY=VALUE texts. Bad input raises a `ValueError`.
    """
    source = experiment_source(experiment)
    folder = None if out is None else path_text(out, "out")
    with _as_a_function("ray", "torch"):
        result = run.train(
            source,
            TrainingReport(),
            out=folder,
            overrides=assignments(overrides),
            resume=resume,
            allow_changed=allow_changed,
        )
    print_evaluation(result)
    return _folder(result["run"])


def sweep(
    experiment: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    overrides: Overrides = None,
    resume: bool = False,
    allow_changed: bool = False,
) -> Path | str:
    """Train every setting of an experiment's sweep at every seed, and return the sweep's folder, as `train` does."""
    source = experiment_source(experiment)
    folder = None if out is None else path_text(out, "out")
    with _as_a_function("ray"):
        result = study.sweep(
            source,
            SweepReport(),
            out=folder,
            overrides=assignments(overrides),
            resume=resume,
            allow_changed=allow_changed,
        )
    print_standings(result)
    return _folder(result["sweep"])


def given_agent() -> Agent:
    """Return the object that `evaluate` was given, so that it is found by name like any agent of the user's."""
    agent = _given_agent.get()
    return agent() if inspect.isclass(agent) else agent


def evaluate(
    agent: PathLike | Agent,
    split: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    overrides: Overrides = None,
    checkpoint: str | int | None = None,
) -> dict[str, Any]:
    """Play an agent, and return its mean scores as `runsleuth evaluate --json` prints them.

    The agent is a run folder, an exported policy, a baseline's name, my_module:MyAgent, llm:MODEL, or an object with
    `act`. `checkpoint` is one of a run's: "best", "last" or an iteration.
    """
    from runsleuth.cli.evaluation import evaluate_agents  # Training needs nothing of the debugger.

    episodes = None if episodes is None else whole_number(episodes, "episodes", least=1)
    seed = whole_number(seed, "seed", least=0)
    changes = assignments(overrides)

    def scores_of(name: str) -> dict[str, Any]:
        with _as_a_function():
            return evaluate_agents(
                [name], split, episodes, seed, changes, None if checkpoint is None else str(checkpoint)
            )

    if isinstance(agent, os.PathLike):  # A Path is a folder, even one that is called "random".
        return scores_of(os.path.abspath(os.path.expanduser(path_text(agent, "the agent"))))
    if isinstance(agent, str):
        return scores_of(agent)
    if not callable(getattr(agent, "act", None)):
        raise InputError(f"the agent must be a path, a name or an object with act(observation), not {agent!r:.60}")
    token = _given_agent.set(agent)
    try:
        name = agent.__name__ if inspect.isclass(agent) else type(agent).__name__
        return scores_of(f"{__name__}:{given_agent.__name__}") | {"agent": name}
    finally:
        _given_agent.reset(token)
