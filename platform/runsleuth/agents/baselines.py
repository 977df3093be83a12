"""The agents that a trained one is compared with: a random one, and those that the env offers."""

import copy
from typing import Any

import numpy as np

from runsleuth.environments.offer import Agent, keeps_offered_actions, offer_of
from runsleuth.environments.resolver import Env
from runsleuth.environments.spaces import MASK, is_masked
from runsleuth.errors import InputError, suggest

RANDOM = "random"


class RandomAgent:
    """Picks evenly among the legal actions."""

    def __init__(self, env: Env, seed: int) -> None:
        self._masked = is_masked(env.observation_space)
        self._actions = copy.deepcopy(env.action_space)
        self._actions.seed(seed)

    def act(self, observation: Any) -> Any:
        """Return a random action."""
        mask = (np.asarray(observation[MASK]) != 0).astype(np.int8) if self._masked else None
        return self._actions.sample(mask)


def baselines_of(env: Env, seed: int = 0) -> dict[str, Agent]:
    """Return the env's baselines by name, the random one first."""
    offered = offer_of(env).baselines if keeps_offered_actions(env) else {}
    return {RANDOM: RandomAgent(env, seed), **offered}


def make_baseline(name: str, env: Env, seed: int = 0) -> Agent:
    """Return one of the env's baselines, or refuse a name that it does not have."""
    baselines = baselines_of(env, seed)
    if name not in baselines:
        raise InputError(f'this env has no baseline "{name}". {suggest(name, baselines)}')
    return baselines[name]
