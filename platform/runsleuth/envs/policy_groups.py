"""Gives each agent of a PettingZoo env a policy, and sums the agents' rewards up as those of one episode."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any, cast

import gymnasium
from gymnasium import Space, spaces

from runsleuth.envs.adapter import POLICIES, Interface, describe_spaces
from runsleuth.envs.critic_only import CRITIC_ONLY
from runsleuth.envs.parallel_view import ByAgent, ParallelView, is_multi_agent
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY, Env
from runsleuth.envs.rewards import RewardKeys, Weighing, components_in, weigh, weighted
from runsleuth.envs.spaces import OBSERVATIONS, is_masked
from runsleuth.envs.steps import OWN_COLUMN, plain_number, read_info
from runsleuth.errors import InputError

Patterns = Mapping[str, Sequence[str]]  # an experiment's `policies`
Groups = dict[str, list[Any]]  # each policy's agents, in the order of the policies' names
STATE_KEY = "env_state"  # in the observations that an agent's networks are trained on


def _spaces(view: ParallelView, agent: Any) -> tuple[Space[Any], Space[Any]]:
    return view.observation_space[agent], view.action_space[agent]


def _groups_by_spaces(view: ParallelView) -> Groups:
    """Group the agents with equal spaces. A group has its first agent's name, less its number if that is unique."""
    firsts: Groups = {}
    for agent in view.possible_agents:
        first = next((first for first in firsts if _spaces(view, first) == _spaces(view, agent)), agent)
        firsts.setdefault(first, []).append(agent)
    names = [re.sub(r"[^\w-]", "_", str(first)) for first in firsts]
    stems = [re.sub(r"[_-]?\d+$", "", name) or "agent" for name in names]
    unique = [stem if stems.count(stem) == 1 else name for stem, name in zip(stems, names, strict=True)]
    return dict(zip(unique, firsts.values(), strict=True))


def _groups_by_patterns(view: ParallelView, patterns: Patterns) -> Groups:
    groups: Groups = {name: [] for name in patterns}
    for name, globs in patterns.items():
        for glob in globs:
            matches = [agent for agent in view.possible_agents if str(agent) == glob]
            matches = matches or [agent for agent in view.possible_agents if fnmatchcase(str(agent), glob)]
            if not matches:
                raise InputError(f'policies.{name}: "{glob}" matches none of the agents {view.possible_agents!s:.200}')
            groups[name] += [agent for agent in matches if agent not in groups[name]]
    for agent in view.possible_agents:
        names = [name for name, agents in groups.items() if agent in agents]
        if len(names) != 1:
            raise InputError(f'policies must give each agent one, and "{agent}" has {" and ".join(names) or "none"}')
        first = groups[names[0]][0]
        if _spaces(view, agent) != _spaces(view, first):
            raise InputError(f'policies.{names[0]}: "{first}" and "{agent}" have different spaces, so cannot share it')
    return groups


def with_state(own: Any, state: Any, space: Space[Any]) -> dict[str, Any]:
    """Join the state to an agent's observation, or the spaces of the two. `space` is that of `own`."""
    if is_masked(space):
        return {**own, OBSERVATIONS: with_state(own[OBSERVATIONS], state, cast(spaces.Dict, space)[OBSERVATIONS])}
    return {**(own if isinstance(space, spaces.Dict) else {OBSERVATIONS: own}), STATE_KEY: state}


def _as_space(parts: Any) -> Any:
    return spaces.Dict({key: _as_space(part) for key, part in parts.items()}) if isinstance(parts, dict) else parts


class PolicyGroups(Weighing, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes around a `ParallelView`, and gives its steps the one reward and the one info of a single env.

    The rewards add up to the mean return of the agents that took part, and likewise each component. The metrics and
    the success are means over the agents' last steps.

    Attributes:
        rewards: those of the agents that acted in the latest step, weighted.
    """

    def __init__(self, env: Env, patterns: Patterns | None, keys: RewardKeys | None) -> None:
        super().__init__(env, keys or RewardKeys(components={}, weights={}))
        self.view = cast(ParallelView, env.unwrapped)
        groups = _groups_by_patterns(self.view, patterns) if patterns else _groups_by_spaces(self.view)
        self.groups = dict(sorted(groups.items()))

    def policy_interfaces(self) -> dict[str, Interface]:
        """Return each policy's interface, in which the env's state is for the critic alone."""
        interfaces = {}
        state = self.view.state_space
        for name, agents in self.groups.items():
            own, actions = _spaces(self.view, agents[0])
            interface = describe_spaces(own if state is None else _as_space(with_state(own, state, own)), actions)
            interfaces[name] = interface | {"feature_names": None, "action_names": None}
            interfaces[name] |= {} if state is None else {CRITIC_ONLY: [STATE_KEY]}
        return interfaces

    def interface(self) -> Interface:
        """Return the first policy's interface. If there are several, it has them all under `POLICIES`."""
        interfaces = self.policy_interfaces()
        return next(iter(interfaces.values())) | ({POLICIES: interfaces} if len(interfaces) > 1 else {})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Begin a new episode."""
        self.rewards: ByAgent = {}
        self._returns: ByAgent = {}
        self._totals: dict[str | None, float] = {}  # over all agents: of each component, and under None of the reward
        self._last_infos: ByAgent = {}
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: ByAgent) -> Any:
        """Step the env."""
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        agents_before = len(self._returns) or 1
        gains: dict[str | None, float] = defaultdict(float, dict.fromkeys(self._totals, 0.0))
        info: dict[str, Any] = {}
        self.rewards = {}
        for agent, reward in cast(ByAgent, rewards).items():
            reward = plain_number(reward, "reward")
            own = infos[agent]
            info |= own
            is_last = truncated or agent not in observations
            read = read_info({**own, COMPONENTS_KEY: components_in(own, self.component_keys)}, is_last) if own else {}
            self._last_infos[agent] = read
            reward, components = weigh(reward, read.get(COMPONENTS_KEY, {}), self._weights)
            self.rewards[agent] = reward
            self._returns[agent] = self._returns.get(agent, 0.0) + _finite(reward)
            for name, gain in ((None, reward), *components.items()):
                gains[name] += gain

        means = {}  # how much each mean has changed, which it also does when an agent joins
        for name, gain in gains.items():
            total = self._totals.get(name, 0.0)
            means[name] = gain / len(self._returns) + total * (1 / len(self._returns) - 1 / agents_before)
            self._totals[name] = total + _finite(gain)
        reward = means.pop(None)
        # The agents' other entries stay, so that a refusal of a misspelt key can list them.
        info = {key: value for key, value in info.items() if key not in (COMPONENTS_KEY, SUCCESS_KEY, METRICS_KEY)}
        if means:
            info[COMPONENTS_KEY] = means
            if isinstance(self.component_keys, str):
                info[self.component_keys] = means
        return observations, reward, terminated, truncated, info | (self._outcome() if terminated or truncated else {})

    def _outcome(self) -> dict[str, Any]:
        """Return the episode's metrics, with the share of agents that succeeded, and each policy's own scores."""
        values = defaultdict(list)
        for policy, agents in self.groups.items():
            for agent in filter(self._returns.__contains__, agents):
                last = self._last_infos[agent]
                values[OWN_COLUMN + policy_column(policy, "episode_return")].append(self._returns[agent])
                if SUCCESS_KEY in last:
                    for column in ("success_rate", policy_column(policy, "success_rate")):
                        values[OWN_COLUMN + column].append(last[SUCCESS_KEY])
                for name, value in last.get(METRICS_KEY, {}).items():
                    values[name].append(value)
        return {METRICS_KEY: {name: fmean(each) for name, each in values.items()}}


def policy_column(policy: str, score: str) -> str:
    """Return the column of a score's mean over one policy's agents."""
    return f"{POLICIES}/{policy}/{score}"


def _finite(value: float) -> float:
    return value if math.isfinite(value) else 0.0


def with_one_reward(env: Env, patterns: Patterns | None, keys: RewardKeys | None) -> Env:
    """Return any env with its reward weighted, and a PettingZoo env's summed up over its agents."""
    return PolicyGroups(env, patterns, keys) if is_multi_agent(env) else weighted(env, keys)
