"""Shows a PettingZoo env as one Gymnasium env, whose observations, actions, rewards and infos are dicts by agent."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import tree
from gymnasium import Space, spaces
from numpy.typing import NDArray

from runsleuth.envs.layers import Env
from runsleuth.envs.masks import MASK_METHOD, mask_size
from runsleuth.envs.parts import blaming
from runsleuth.envs.spaces import MASK, OBSERVATIONS, beside_mask, flat_mask, is_masked, with_mask
from runsleuth.errors import InputError, WorkError, one_line

ByAgent = dict[Any, Any]
IMAGE_AXES = 3
NO_STATE = np.zeros(0, np.float32)


class AgentSpaces(spaces.Dict):
    """The space of each possible agent. A value has only the agents that act."""


def as_gymnasium_env(creator: Callable[..., Any], /, **settings: Any) -> Any:
    """Return the env that `creator` makes, inside a `ParallelView` if it is PettingZoo's."""
    env = creator(**settings)
    if type(env).__module__.startswith("supersuit.vector"):
        raise InputError("it is one of SuperSuit's vector envs. Return the parallel env, from before it is made one")
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise InputError(
                "it is a turn-based PettingZoo env (AEC) that cannot be converted to a parallel one, "
                'since its metadata has no "is_parallelizable". Only agents that act at the same time can be trained'
            )
        env = pettingzoo.utils.aec_to_parallel(env)
    if not (pettingzoo and isinstance(env, pettingzoo.ParallelEnv)):
        return env
    if type(env) is pettingzoo.utils.conversions.aec_to_parallel_wrapper:
        env.aec_env.last = partial(env.aec_env.last, observe=False)  # Each step would discard these observations.
    return ParallelView(env)


def is_multi_agent(env: Env) -> bool:
    """Say whether the env stands for a PettingZoo env."""
    return isinstance(env.unwrapped, ParallelView)


def _flat_state(env: Any) -> NDArray[np.float32]:
    """Return the numbers in an env's `state()`, without its pictures. NaN and infinity count as 0."""
    parts = [np.asarray(part, np.float32) for part in tree.flatten(env.state()) if part is not None]
    state = np.concatenate([NO_STATE, *(part.ravel() for part in parts if part.ndim < IMAGE_AXES)])
    state[~np.isfinite(state)] = 0
    return state


def _first_state(env: Any) -> NDArray[np.float32]:
    """Return the state, which is empty if the env has none. Many envs keep some attribute of their own in its place."""
    if callable(env.state) and callable(env.unwrapped.state):
        with blaming("state() fails"), suppress(NotImplementedError):
            return _flat_state(env)
    return NO_STATE


class ParallelView(gymnasium.Env[ByAgent, ByAgent]):
    """Stands for a parallel env, whose other attributes it passes on. The episode ends when no agent is left.

    The observations are those of the agents that act next. One with a mask is a dict of `observations` and
    `action_mask`. The rewards and the infos are those of the agents that have just acted.

    Attributes:
        state_space: that of `state()`, or None if no critic is to see it.
        final_observations: those of the agents that the latest step has truncated.
    """

    observation_space: AgentSpaces
    action_space: AgentSpaces

    def __init__(self, parallel_env: Any) -> None:
        self._env = parallel_env
        self.metadata = dict(getattr(parallel_env, "metadata", {}))
        self.render_mode = getattr(parallel_env, "render_mode", None)
        _, infos = self._reset(None, None)  # Only now can it show a mask or a state.
        agents = getattr(parallel_env, "possible_agents", None)
        if not agents:
            raise InputError("a PettingZoo env must list in possible_agents every agent that may take part")
        self._has_info_masks = any(MASK in info for info in infos.values())
        self.action_space = AgentSpaces({agent: parallel_env.action_space(agent) for agent in agents})
        self.observation_space = AgentSpaces({agent: self._observation_space(agent) for agent in agents})
        self._masked = {agent for agent in agents if is_masked(self.observation_space[agent])}
        if hasattr(self, MASK_METHOD) and not self._masked:
            raise InputError(f'{MASK_METHOD} is not read here. Give each agent an "{MASK}" in its observation or info')
        self._state = _first_state(parallel_env)
        self.state_space = spaces.Box(-np.inf, np.inf, self._state.shape) if len(self._state) else None
        self._observations: ByAgent = {}
        self.final_observations: ByAgent = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env if hasattr(self._env, name) else self._env.unwrapped, name)

    def _observation_space(self, agent: Any) -> Space[Any]:
        space: Space[Any] = self._env.observation_space(agent)
        size = mask_size(self.action_space[agent])
        if isinstance(space, spaces.Dict) and MASK in space.spaces:
            if not size:
                raise InputError(f'"{agent}" has an {MASK}, and its actions {self.action_space[agent]} are no choices')
            rest = beside_mask(space.spaces)
            return with_mask(spaces.Dict(rest) if isinstance(rest, dict) else rest, size)
        return with_mask(space, size) if size and self._has_info_masks else space

    def state(self) -> NDArray[np.float32]:
        """Return the env's state, [entries]. If it cannot give one once its agents are gone, the last one stands in."""
        try:
            state = _flat_state(self._env)
            if state.shape != self._state.shape:
                raise ValueError(f"it has {len(state)} entries, and had {len(self._state)} at first")
            self._state = state
        except Exception as error:
            if self._env.agents:
                raise WorkError(f"state() fails: {one_line(error)}") from error
        return self._state

    def spaces_of(self, agent: Any) -> Env:
        """Return an env that has only an agent's spaces, to which a policy can be fitted."""
        env: Env = gymnasium.Env()
        env.observation_space, env.action_space = self.observation_space[agent], self.action_space[agent]
        return env

    def _shown(self, agent: Any, observation: Any, info: Mapping[str, Any]) -> Any:
        """Return an agent's observation with any mask. Where its info gives none, every action is legal."""
        if agent not in self._masked:
            if MASK in info:
                raise WorkError(f'"{agent}" has info["{MASK}"], which needs discrete actions and a mask from the reset')
            return observation
        if isinstance(observation, Mapping) and MASK in observation:
            return {MASK: flat_mask(observation[MASK]), OBSERVATIONS: beside_mask(observation)}
        mask = np.ones(mask_size(self.action_space[agent]) or 0) if info.get(MASK) is None else info[MASK]
        return {MASK: flat_mask(mask), OBSERVATIONS: observation}

    def _observe(self, agents: list[Any], observations: ByAgent, infos: ByAgent) -> ByAgent:
        for agent in agents:
            if agent not in observations or agent not in self.action_space.spaces:
                raise WorkError(f'"{agent}" is among the agents, so it needs an observation and must be a possible one')
        self._observations = {agent: self._shown(agent, observations[agent], infos.get(agent, {})) for agent in agents}
        return self._observations

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[ByAgent, ByAgent]:
        started = self._env.reset(seed=seed, options=options)
        if not (isinstance(started, tuple) and len(started) == 2 and self._env.agents):
            raise WorkError("reset must return (observations, infos), and leave at least one agent in agents")
        return started

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        """Begin a new episode."""
        observations, infos = self._reset(seed, options)
        self.final_observations = {}
        return self._observe(self._env.agents, observations, infos), {}

    def step(self, actions: ByAgent) -> Any:
        """Step the agents that act. Any other's action is left out."""
        acting = self._observations
        if not (isinstance(actions, Mapping) and acting.keys() <= actions.keys()):
            raise WorkError(f"the actions must be a dict with one for each of {list(acting)}, not {actions!r:.100}")
        stepped = self._env.step({agent: actions[agent] for agent in acting})
        if len(stepped) != 5 or not all(isinstance(part, dict | Mapping) for part in stepped):
            raise WorkError("step must return (observations, rewards, terminations, truncations, infos), each a dict")
        observations, rewards, terminated, truncated, infos = stepped
        if any(rewards[agent] for agent in rewards.keys() - acting.keys()):
            warnings.warn("a reward for an agent that has not acted in that step is ignored", stacklevel=1)
        self.final_observations = {
            agent: self._shown(agent, observations[agent], infos.get(agent, {})) if agent in observations else before
            for agent, before in acting.items()
            if truncated.get(agent) and not terminated.get(agent)
        }
        staying = [agent for agent in self._env.agents if not (terminated.get(agent) or truncated.get(agent))]
        return (
            self._observe(staying, observations, infos),
            {agent: rewards.get(agent, 0.0) for agent in acting},
            not (staying or self.final_observations),
            not staying and bool(self.final_observations),
            {agent: infos.get(agent, {}) for agent in acting},
        )

    def render(self) -> Any:
        """Return what the env renders."""
        return self._env.render()

    def close(self) -> None:
        """Close the env."""
        self._env.close()
