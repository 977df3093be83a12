"""Finds the agent that a name stands for, and the env on which to evaluate it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import BASELINES, make_baseline
from runsleuth.agents.envs import DEBUGGER, Env, blaming, env_class, import_source
from runsleuth.agents.evaluation import Agent, evaluate
from runsleuth.agents.policy import Policy
from runsleuth.errors import InputError, suggest
from runsleuth.experiment.document import Document
from runsleuth.experiment.loading import revise
from runsleuth.experiment.preflight import make_evaluation_env
from runsleuth.files import user_path
from runsleuth.runs.checkpoint import STATE_FILE, checkpoints_in, load_checkpoint
from runsleuth.runs.folder import RECORD_FILE, RunFolder


def _as_evaluation_key(assignment: str) -> str:
    """`inspections=2` and `env.config.inspections=2` both mean the env that is evaluated on."""
    if assignment.startswith(("env.id=", "env.config=", "env=", "evaluation.")):
        return assignment
    return "evaluation.env." + assignment.removeprefix("env.config.")


def _own_agent(name: str) -> Agent:
    source, _, attribute = name.rpartition(":")
    if not source:
        hint = f"Name its class, as in {name}:MyAgent." if name.endswith(".py") else suggest(name, BASELINES)
        raise InputError(f'"{name}" is not a run folder, a baseline or my_module:MyAgent. {hint}')
    module = import_source(source)
    if not hasattr(module, attribute):
        raise InputError(f'{source} has no "{attribute}"')
    with blaming(f'cannot make the agent "{name}"'):
        agent: Agent = getattr(module, attribute)()
    if not callable(getattr(agent, "act", None)):
        raise InputError(f'the agent "{name}" has no act(observation)')
    return agent


def trained_agent(path: Path, env: Env) -> Agent:
    checkpoints = [path] if (path / STATE_FILE).exists() else checkpoints_in(path)
    if not checkpoints:
        raise InputError(f"the run {path} has no checkpoint")
    checkpoint = load_checkpoint(checkpoints[-1])
    policy = Policy(checkpoint.policy, checkpoint.weights)
    policy.check_fits(env)
    return policy


def evaluate_named(
    name: str, split: str | None, episodes: int | None, seed: int, overrides: Sequence[str]
) -> dict[str, Any]:
    """A run plays with its latest checkpoint on its own evaluation env, and any other agent on the debugger env."""
    path = user_path(name)
    trained = name not in BASELINES and path.is_dir()
    document = Document("evaluate", {"name": name, "env": {"id": DEBUGGER}, "stop": {"iterations": 1}})
    if trained:
        run = path.parent.parent if (path / STATE_FILE).exists() else path
        document = Document(str(run / RECORD_FILE), RunFolder(run).record()["experiment"])
        document.data["evaluation"]["episodes"] = None  # that limit was to keep training fast
    experiment = revise(document, Path.cwd(), [_as_evaluation_key(assignment) for assignment in overrides])
    default_split = getattr(env_class(experiment.env.id), "evaluation_settings", {}).get("split")
    if split and not default_split:
        raise InputError(f'--split does not apply: env "{experiment.env.id}" has no splits')
    split = default_split and (split or experiment.evaluation.env.get("split", default_split))

    with make_evaluation_env(experiment, **({"split": split} if split else {})) as env:
        if trained:
            agent = trained_agent(path, env)
        else:
            agent = make_baseline(name, env, seed) if name in BASELINES else _own_agent(name)
        scores = evaluate(agent, env, episodes or experiment.evaluation.episodes, seed)
    return {"agent": name, **({"split": split} if split else {}), **scores}
