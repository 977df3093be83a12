"""Opens a trained agent from a run folder or an export."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runsleuth.agents.batch_evaluation import copies_of
from runsleuth.agents.checkpoint_choice import BEST, LAST, choose_checkpoint
from runsleuth.agents.exported import GRAPH_FILE, POLICY_FILE, read_graph, read_policy
from runsleuth.agents.onnx.policy import GraphPolicy
from runsleuth.agents.policy import Policy
from runsleuth.agents.team import Team
from runsleuth.cluster.shipped import path_on_node
from runsleuth.envs.adapter import POLICIES
from runsleuth.envs.offer import Agent
from runsleuth.envs.parallel_view import is_multi_agent
from runsleuth.envs.parts import blaming
from runsleuth.envs.resolver import Env
from runsleuth.errors import InputError
from runsleuth.files import user_path
from runsleuth.models.architecture import has_user_network
from runsleuth.runs.checkpoint import load_checkpoint
from runsleuth.runs.folder import (
    CHECKPOINTS_FOLDER,
    DROPPED_FOLDER,
    EVENTS_FOLDER,
    REPLAY_FOLDER,
    SWEEP_FILE,
    RunFolder,
)
from runsleuth.runs.relocation import moved_paths, relocated
from runsleuth.runs.storage import S3, Location, mirrored

SHIPPED_WEIGHTS = ".init_from"  # A cluster's node finds the shipped weights of a source at SOURCE/.init_from.


@dataclass(frozen=True)
class TrainedAgent:
    """A trained agent as it is stored."""

    description: dict[str, Any]
    weights: dict[str, Any]
    source: dict[str, Any]  # its `experiment` and `env_steps`, and in a sweep its `evaluation_base`
    graph: bytes | None = None  # in ONNX. Only the export of a user's own network has one.
    is_export: bool = False
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the files that a run trained on, by present path
    note: str | None = None  # on which of a run's checkpoints it is

    @property
    def needs_users_code(self) -> bool:
        """Whether it can act only through a network class of the user's."""
        return self.graph is None and has_user_network(self.description)

    @property
    def hidden(self) -> list[int]:
        """The widths of its hidden dense layers, which only its weights record."""
        biases = {name: bias for name, bias in self.weights.items() if re.fullmatch(r"policy\.\d+\.bias", name)}
        in_order = sorted(biases, key=lambda name: int(name.split(".")[1]))
        return [len(biases[name]) for name in in_order[:-1]]

    @property
    def policies(self) -> dict[str, "TrainedAgent"]:
        """Each of its policies by name, as an agent of its own. It is empty unless there are several."""
        shared = {key: value for key, value in self.description.items() if key != POLICIES}
        policies = {}
        for index, (name, interface) in enumerate(self.description.get(POLICIES, {}).items()):
            prefix = f"{POLICIES}.{index}."
            weights = {key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)}
            policies[name] = replace(self, description=shared | interface, weights=weights)
        return policies

    def agent(self, env: Env) -> Policy | GraphPolicy | Team:
        """Return its policy. Raise `InputError` if the env's spaces differ from those it was trained on."""
        if is_multi_agent(env):
            return self._team(env)
        if self.needs_users_code:
            raise InputError('this run has its own network. Give the policy that "runsleuth export" makes of it.')
        policy = GraphPolicy(self.description, self.graph) if self.graph else Policy(self.description, self.weights)
        policy.check_fits(env)
        return policy

    def _team(self, env: Env) -> Team:
        """Return a copy of its policy for each agent of a PettingZoo env. A single policy plays them all."""
        groups, policies = env.get_wrapper_attr("groups"), self.policies
        if policies and policies.keys() != groups.keys():
            raise InputError(f"the agent has the policies {list(policies)}, and this env needs {list(groups)}")
        members: dict[object, Agent] = {}
        for name, agents in groups.items():
            with blaming(f'for "{agents[0]}"'):
                policy = policies.get(name, self).agent(env.get_wrapper_attr("spaces_of")(agents[0]))
            members |= zip(agents, copies_of(policy, len(agents)), strict=True)
        return Team(members)


def exports_inside(folder: Path) -> list[Path]:
    """Return the export of each policy, if the folder is an export of several."""
    inside = sorted(file.parent for file in folder.glob(f"*/{POLICY_FILE}"))
    return inside if len(inside) > 1 and not RunFolder(folder).exists() and not (folder / SWEEP_FILE).exists() else []


def _open_export(folder: Path) -> TrainedAgent:
    if (folder / POLICY_FILE).exists():
        header, weights = read_policy(folder)
        source = relocated(header["source"], folder)
        return TrainedAgent(header["policy"], weights, source, read_graph(folder, header), is_export=True)
    policies = {inside.name: _open_export(inside) for inside in exports_inside(folder)}
    first = next(iter(policies.values()))
    description = first.description | {POLICIES: {name: policy.description for name, policy in policies.items()}}
    weights = {
        f"{POLICIES}.{index}.{name}": value
        for index, policy in enumerate(policies.values())
        for name, value in policy.weights.items()
    }
    return replace(first, description=description, weights=weights)


def _is_needed(file: str) -> bool:
    return not file.startswith((EVENTS_FOLDER, DROPPED_FOLDER, REPLAY_FOLDER))


def open_trained(name: str, choice: str | None = None) -> TrainedAgent:
    """Open an exported policy, a checkpoint's folder, or a run.

    `choice` is a run's checkpoint: `best`, `last` or an iteration. The default is its latest undamaged one.
    """
    if not (choice in (None, BEST, LAST) or re.fullmatch("[0-9]{1,18}", str(choice))):
        raise InputError(f"--checkpoint must be {BEST}, {LAST} or an iteration's number, not {choice!r:.60}")
    location = Location.of(name)
    run, inside, iteration = location.text.rpartition(f"/{CHECKPOINTS_FOLDER}/")
    chosen = iteration if inside and iteration.isdigit() else None
    with mirrored(Location(run) if chosen else location, _is_needed) as mirror:
        is_export = (mirror.path / POLICY_FILE).exists() or exports_inside(mirror.path)
        if choice and (chosen or is_export):
            raise InputError(f"--checkpoint chooses among a run's checkpoints, and {name} is one policy")
        if is_export:
            return _open_export(mirror.path)
        if (mirror.path / SWEEP_FILE).exists():
            raise InputError(f"{mirror.path} holds a sweep. Name one of the trials in it.")
        record = relocated(RunFolder(mirror.path).record(), mirror.path)
        checkpoint, note = choose_checkpoint(RunFolder(mirror.path), mirror.location, chosen or choice or LAST)
    source: dict[str, Any] = {key: record[key] for key in ("experiment", "evaluation_base", "env") if key in record}
    source["env_steps"] = checkpoint.progress["env_steps"]
    moved = moved_paths(record, mirror.path)
    fingerprints = {moved.get(path, path): digest for path, digest in record.get("fingerprints", {}).items()}
    return TrainedAgent(
        checkpoint.policy, checkpoint.weights, source, fingerprints=fingerprints, note=None if chosen else note
    )


def open_source(name: str) -> TrainedAgent:
    """Open what `init_from` or `teacher` names, or on a cluster's node the part of it that was shipped."""
    if not name.startswith(S3):
        shipped = path_on_node(Path(name, SHIPPED_WEIGHTS))
        if shipped.is_dir():
            checkpoint = load_checkpoint(shipped)
            graph = (shipped / GRAPH_FILE).read_bytes() if (shipped / GRAPH_FILE).exists() else None
            return TrainedAgent(checkpoint.policy, checkpoint.weights, source={}, graph=graph)
    if not is_stored(name):
        raise InputError(f"{Location(name)} is not the folder of a run, of a checkpoint or of an exported policy")
    return open_trained(name)


def open_for_command(name: str, choice: str | None) -> TrainedAgent:
    """Open an agent for a command that takes `--checkpoint`, and print which it took if that could surprise."""
    trained = open_trained(name, choice)
    if trained.note:
        print(f"{name}: {trained.note}", file=sys.stderr)
    return trained


def open_stored(names: Sequence[str], reserved: Collection[str], choice: str | None) -> dict[str, TrainedAgent]:
    """Open the agents that are runs or exports. A name in `reserved` is a baseline, even if a folder has it too."""
    stored = [name for name in names if name not in reserved and is_stored(name)]
    if choice and not stored:
        raise InputError("--checkpoint chooses among a run's checkpoints, and no agent is a run folder")
    return {name: open_for_command(name, choice) for name in stored}


def is_stored(name: str) -> bool:
    """Say whether an agent's name is the path of a run or an export."""
    return name.startswith(S3) or user_path(name).is_dir()
