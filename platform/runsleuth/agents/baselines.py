"""The agents that a trained one is compared with: a random one, and those that the env offers."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from runsleuth.agents.team import Team
from runsleuth.envs.actions import ActionAdapter
from runsleuth.envs.masks import CHOICE_SPACES
from runsleuth.envs.offer import Agent, offer_of, offering_env, reset_agent
from runsleuth.envs.parallel_view import AgentSpaces
from runsleuth.envs.parts import blaming, import_source
from runsleuth.envs.resolver import Env
from runsleuth.envs.spaces import MASK, describe, flat_mask
from runsleuth.errors import InputError, WorkError, one_line, suggest
from runsleuth.runs.episodes import RANDOM


class RandomAgent:
    """Samples uniformly among the legal actions."""

    def __init__(self, actions: gymnasium.Space[Any], seed: int) -> None:
        self.takes_action_mask = isinstance(actions, CHOICE_SPACES)
        self._actions = copy.deepcopy(actions)
        self._actions.seed(seed)

    def act(self, observation: Any) -> Any:
        """Return a random action."""
        has_mask = self.takes_action_mask and isinstance(observation, Mapping) and MASK in observation
        mask = flat_mask(observation[MASK]) if has_mask else None
        if mask is None or mask.all():
            return self._actions.sample()
        if isinstance(self._actions, gymnasium.spaces.Discrete):
            return self._actions.sample(mask.astype(np.int8))
        # The argmax of uniform draws, with illegal values at -1, is uniform over the legal values.
        draws = np.where(mask, self._actions.np_random.random(len(mask)), -1)
        return ActionAdapter(describe(self._actions, actions=True)).greedy(draws)


def random_agent(actions: gymnasium.Space[Any], seed: int) -> RandomAgent | Team:
    """Return a `RandomAgent`, or for a PettingZoo env a team of them."""
    if not isinstance(actions, AgentSpaces):
        return RandomAgent(actions, seed)
    seeds = np.random.SeedSequence(seed).generate_state(len(actions)).tolist()
    return Team({agent: RandomAgent(actions[agent], own) for agent, own in zip(actions, seeds, strict=True)})


class BaselineError(WorkError):
    """A baseline that the env offers has failed to act."""


class _ObservationRecorder(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Keeps the latest observation of the env inside it, before other wrappers change that."""

    latest: Any = None

    def observation(self, observation: Any) -> Any:
        self.latest = copy.deepcopy(observation)  # A wrapper may change it in place.
        return observation


def recorder_around(inner: Env, env: Env) -> _ObservationRecorder | None:
    """Return the recorder directly around `inner`, and insert one if needed. Return None if it has no wrappers."""
    while isinstance(env, gymnasium.Wrapper):
        if env.env is inner:
            if isinstance(env, _ObservationRecorder):
                return env
            env.env = _ObservationRecorder(inner)
            return env.env
        env = env.env
    return None


class _OfferedBaseline:
    """Gives an env's baseline that env's own observations, before any wrapper changes them."""

    def __init__(self, name: str, agent: Agent, recorder: _ObservationRecorder | None) -> None:
        self._name = name
        self._agent = agent
        self._recorder = recorder

    def reset(self) -> None:
        with self._naming_failures():
            reset_agent(self._agent)

    def act(self, observation: Any) -> Any:
        with self._naming_failures():
            return self._agent.act(self._recorder.latest if self._recorder else observation)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise BaselineError(f'the baseline "{self._name}" failed: {one_line(error)}') from error


def baselines_of(env: Env, seed: int = 0) -> dict[str, Agent]:
    """Return the env's baselines by name, the random one first. Ask for them before the episode's reset.

    The env's own baselines are left out if a wrapper has changed the action space.
    """
    offer = offer_of(env)
    # An env with no fixed cases samples its episodes from `seed`. The same seed would leak them to this agent.
    random_seed = seed + 1 if offer.cases is None else seed
    baselines: dict[str, Agent] = {RANDOM: random_agent(env.action_space, random_seed)}
    inner = offering_env(env)
    if inner.action_space == env.action_space:
        for name, agent in offer.baselines.items():
            baselines[name] = _OfferedBaseline(name, agent, recorder_around(inner, env))
    return baselines


def make_baseline(name: str, env: Env, seed: int = 0) -> Agent:
    """Return one of the env's baselines, or refuse a name that it does not have."""
    baselines = baselines_of(env, seed)
    if name not in baselines:
        raise InputError(f'this env has no baseline "{name}". {suggest(name, baselines)}')
    return baselines[name]


def imported_agent(name: str) -> Agent:
    """Return a new agent of the class that `my_module:MyAgent` names."""
    source, _, attribute = name.rpartition(":")
    module = import_source(source)
    if not hasattr(module, attribute):
        raise InputError(f'{source} has no "{attribute}"')
    with blaming(f'cannot make the agent "{name}"'):
        agent: Agent = getattr(module, attribute)()
    if not callable(getattr(agent, "act", None)):
        raise InputError(f'the agent "{name}" has no act(observation)')
    return agent


def untrained_agent(name: str, env: Env, seed: int = 0) -> Agent:
    """Return one of the env's baselines, or an agent of the user's that is named as `my_module:MyAgent`."""
    baselines = baselines_of(env, seed)
    if name in baselines:
        return baselines[name]
    if name.rpartition(":")[0]:
        return imported_agent(name)
    hint = f"Name its class, as in {name}:MyAgent." if name.endswith(".py") else suggest(name, baselines)
    raise InputError(f'"{name}" is not a run folder, an exported policy, a baseline or my_module:MyAgent. {hint}')
