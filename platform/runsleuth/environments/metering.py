"""Judges the trials of a sweep over wrappers on the same rewards, though each needs its own wrappers to play."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from runsleuth.environments.parts import NamedPart
from runsleuth.environments.resolver import Env
from runsleuth.environments.steps import plain_number
from runsleuth.errors import InputError


class RewardMeter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards of the env inside it, however many steps the wrappers around it take."""

    unread_reward = 0.0

    def step(self, action: Any) -> Any:
        """Step the env, and note its reward."""
        stepped = self.env.step(action)
        self.unread_reward += plain_number(stepped[1], "reward")
        return stepped


class MeteredReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Pays what the `RewardMeter` further in has seen, whatever the wrappers between them made of it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        while not isinstance(env, RewardMeter):
            if not isinstance(env, gymnasium.Wrapper):
                raise InputError("a swept wrapper must be a gymnasium.Wrapper around the env that it is given")
            env = env.env
        self._meter = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the env. Steps that a wrapper takes meanwhile are not the agent's."""
        started = self.env.reset(seed=seed, options=options)
        self._meter.unread_reward = 0.0
        return started

    def step(self, action: Any) -> Any:
        """Step the env, and pay the meter's reward."""
        observation, _, *rest = self.env.step(action)
        reward = self._meter.unread_reward
        self._meter.unread_reward = 0.0
        return observation, reward, *rest


def paying_as_inside(wrappers: Sequence[NamedPart], kept: int) -> list[NamedPart]:
    """Return wrappers with the same observations and actions, but with the rewards of the first `kept` alone."""
    meter = NamedPart(id=f"{__name__}:{RewardMeter.__name__}", config={})
    payer = NamedPart(id=f"{__name__}:{MeteredReward.__name__}", config={})
    return [*wrappers[:kept], meter, *wrappers[kept:], payer]
