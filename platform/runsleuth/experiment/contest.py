"""Finds the agent that a name stands for, and evaluates or exports it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runsleuth.agents.baselines import BASELINES, make_baseline
from runsleuth.agents.envs import DEBUGGER, Env, blaming, env_class, import_source, make_env
from runsleuth.agents.evaluation import Agent, evaluate
from runsleuth.agents.exported import POLICY_FILE, read_policy, write_policy
from runsleuth.agents.policy import Policy
from runsleuth.errors import InputError, suggest
from runsleuth.experiment.document import Document
from runsleuth.experiment.loading import revise
from runsleuth.experiment.preflight import held_out_split, make_evaluation_env
from runsleuth.experiment.schema import SlateExperiment
from runsleuth.files import make_writable_folder, user_path, warn_of_damage
from runsleuth.policies import ranks_slates
from runsleuth.runs.checkpoint import Checkpoint, fallback_warning, load_checkpoint, newest_usable
from runsleuth.runs.folder import CHECKPOINTS_FOLDER, DROPPED_FOLDER, EVENTS_FOLDER, SWEEP_FILE, RunFolder
from runsleuth.runs.location import S3, Location, Mirror, mirrored
from runsleuth.slates.logs import Logs


@dataclass(frozen=True)
class Trained:
    description: dict[str, Any]
    weights: dict[str, Any]
    source: dict[str, Any]  # its `experiment` and `env_steps`, and in a sweep its `evaluation_base`

    def agent(self, env: Env) -> Policy:
        policy = Policy(self.description, self.weights)
        policy.check_fits(env)
        return policy


def _chosen_checkpoint(mirror: Mirror, name: str) -> Checkpoint:
    folder = mirror.path / CHECKPOINTS_FOLDER / name
    if not folder.is_dir():
        raise InputError(f"the run {mirror.path} has no checkpoint {name}")
    return load_checkpoint(folder)


def _latest_checkpoint(mirror: Mirror) -> Checkpoint:
    checkpoint, problems = newest_usable(RunFolder(mirror.path))
    if checkpoint is None:
        reasons = f" that is whole: {'; '.join(problems)}" if problems else ""
        raise InputError(f"the run {mirror.path} has no checkpoint{reasons}")
    for problem in problems:
        warn_of_damage(f"{mirror.location}: {fallback_warning(problem, checkpoint)}")
    return checkpoint


def _is_needed(file: str) -> bool:
    return not file.startswith((EVENTS_FOLDER, DROPPED_FOLDER))


def open_trained(name: str) -> Trained:
    """An exported policy, a run's latest whole checkpoint, or one of its checkpoints by that one's folder."""
    location = Location.of(name)
    run, inside, iteration = location.text.rpartition(f"/{CHECKPOINTS_FOLDER}/")
    chosen = iteration if inside and iteration.isdigit() else None
    with mirrored(Location(run) if chosen else location, _is_needed) as mirror:
        if (mirror.path / POLICY_FILE).exists():
            header, weights = read_policy(mirror.path)
            return Trained(header["policy"], weights, header["source"])
        if (mirror.path / SWEEP_FILE).exists():
            raise InputError(f"{mirror.path} holds a sweep. Name one of the trials in it.")
        record = RunFolder(mirror.path).record()
        checkpoint = _chosen_checkpoint(mirror, chosen) if chosen else _latest_checkpoint(mirror)
    source = {key: record[key] for key in ("experiment", "evaluation_base", "env") if key in record}
    return Trained(checkpoint.policy, checkpoint.weights, source | {"env_steps": checkpoint.progress["env_steps"]})


def export(run: str, out: str) -> dict[str, Any]:
    trained = open_trained(run)
    with mirrored(Location.of(out)) as mirror:
        make_writable_folder(mirror.path)
        if any(mirror.path.iterdir()):
            raise InputError(f"{mirror.path} is not empty, and is never overwritten. Choose another --out.")
        write_policy(mirror.path, trained.description, trained.weights, trained.source)
        mirror.push()
    return {"policy": mirror.location.text, "env_steps": trained.source["env_steps"]}


def _as_evaluation_key(assignment: str) -> str:
    """`inspections=2` and `env.config.inspections=2` both mean the env that is evaluated on."""
    if assignment.startswith(("env.id=", "env.config=", "env=", "evaluation.")):
        return assignment
    return "evaluation.env." + assignment.removeprefix("env.config.")


def _own_agent(name: str) -> Agent:
    source, _, attribute = name.rpartition(":")
    if not source:
        hint = f"Name its class, as in {name}:MyAgent." if name.endswith(".py") else suggest(name, BASELINES)
        raise InputError(f'"{name}" is not a run folder, an exported policy, a baseline or my_module:MyAgent. {hint}')
    module = import_source(source)
    if not hasattr(module, attribute):
        raise InputError(f'{source} has no "{attribute}"')
    with blaming(f'cannot make the agent "{name}"'):
        agent: Agent = getattr(module, attribute)()
    if not callable(getattr(agent, "act", None)):
        raise InputError(f'the agent "{name}" has no act(observation)')
    return agent


def is_trained(name: str) -> bool:
    return name not in BASELINES and (name.startswith(S3) or user_path(name).is_dir())


def _value_on_logs(
    trained: Trained, document: Document, split: str | None, rows: int | None, overrides: Sequence[str]
) -> dict[str, Any]:
    from runsleuth.slates.policy import SlatePolicy  # which needs torch, as no other agent does

    experiment = revise(document, Path.cwd(), overrides)
    assert isinstance(experiment, SlateExperiment)
    split = split or held_out_split(experiment)
    policy = SlatePolicy.from_weights(trained.description, trained.weights)
    return {"split": split, **policy.evaluate(Logs(experiment.logs), split, rows or experiment.evaluation.episodes)}


def consultant(name: str) -> Agent:
    """An agent for a run whose answer nobody knows."""
    if name == "oracle":
        raise InputError("the oracle reads a case's answer, and a script has none")
    env = make_env(DEBUGGER, {})
    if not is_trained(name):
        return make_baseline(name, env) if name in BASELINES else _own_agent(name)
    if ranks_slates((trained := open_trained(name)).description):
        raise InputError(f"{name} ranks slates, and cannot play the debugger env")
    return trained.agent(env)


def evaluate_named(
    name: str, split: str | None, episodes: int | None, seed: int, overrides: Sequence[str]
) -> dict[str, Any]:
    """A trained agent plays on its own evaluation env, and any other on the debugger env."""
    trained = open_trained(name) if is_trained(name) else None
    data: dict[str, Any] = {"name": name, "env": {"id": DEBUGGER}, "stop": {"iterations": 1}}
    if trained:
        data = copy.deepcopy(trained.source["experiment"])
        if not data["env"] or data["env"]["id"] == DEBUGGER:  # with a whole split to play, a limit was only for speed
            data["evaluation"]["episodes"] = None
        if ranks_slates(trained.description):
            return {"agent": name, **_value_on_logs(trained, Document(name, data), split, episodes, overrides)}
        data["env"]["config"] = trained.source.get("evaluation_base", data["env"]["config"])
    experiment = revise(Document(name, data), Path.cwd(), [_as_evaluation_key(assignment) for assignment in overrides])
    default_split = getattr(env_class(experiment.env.id), "evaluation_settings", {}).get("split")
    if split and not default_split:
        raise InputError(f'--split does not apply: env "{experiment.env.id}" has no splits')
    split = default_split and (split or experiment.evaluation.env.get("split", default_split))

    with make_evaluation_env(experiment, None, **({"split": split} if split else {})) as env:
        if trained:
            agent: Agent = trained.agent(env)
        else:
            agent = make_baseline(name, env, seed) if name in BASELINES else _own_agent(name)
        scores = evaluate(agent, env, episodes or experiment.evaluation.episodes, seed)
    return {"agent": name, **({"split": split} if split else {}), **scores}
