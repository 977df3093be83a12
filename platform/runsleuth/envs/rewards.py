"""Finds a reward's components in `info`, and weighs them for training.

    weighted reward = reward + Σ (weight - 1) · component

So the part of the reward that no component covers keeps the weight 1, unless `unattributed` is given another. The
same arithmetic serves floats, arrays and tensors. It never reads a value, so a tensor keeps its device and its graph.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from runsleuth.envs.resolver import COMPONENTS_KEY, Env
from runsleuth.envs.steps import MAPPINGS, plain_number
from runsleuth.errors import InputError, WorkError

UNATTRIBUTED = "unattributed"
ROUNDING = 1e-6  # relative to the returns. A smaller unattributed reward is float32 rounding error.
NOTABLE_SHARE = 0.01  # of the reward. Where more is unattributed under weights, the user is told this:
SUMMANDS = (
    "A weight w adds (w - 1) times its component, which is right only if the reward is a sum with that term. "
    f"Set env.reward_weights.{UNATTRIBUTED} to 1 if it is, or to 0 to train on the weighted components alone."
)

Info = Mapping[str, Any]
ComponentKeys = str | Mapping[str, str]  # the key of `info` that holds a dict of components, or the key of each


class RewardKeys(TypedDict):
    """An experiment's `env.reward_components` and `env.reward_weights`, as plain data."""

    components: ComponentKeys
    weights: dict[str, float]


def components_in(info: Info, keys: ComponentKeys) -> Mapping[str, Any]:
    """Return the components that a step's `info` has, by name. With no keys, they are `info["reward_components"]`."""
    if keys and not isinstance(keys, str):
        return {name: info[key] for name, key in keys.items() if key in info}
    key = keys if isinstance(keys, str) else COMPONENTS_KEY
    components = info.get(key)
    if components is not None and not isinstance(components, MAPPINGS):
        raise WorkError(f'info["{key}"] must be a dict of floats, not {components!r:.100}')
    return components or {}


def with_unattributed(components: Mapping[str, float], returns: float, episodes: int) -> dict[str, float]:
    """Return the components of some episodes' summed returns, plus `unattributed` for any part that they miss."""
    rest = returns - sum(components.values())
    if abs(rest) > ROUNDING * max(episodes, abs(returns)):
        return {**components, UNATTRIBUTED: components.get(UNATTRIBUTED, 0.0) + rest}
    return dict(components)


def weigh(reward: Any, components: Mapping[str, Any], weights: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the weighted reward and the weighted components, and change no argument.

    Args:
        reward: a float, or [envs].
        components: each like `reward`. Gymnasium's masks, named `_<name>`, may be among them.
        weights: each a float, or [envs].
    """
    weighted = dict(components)
    if UNATTRIBUTED in weights:
        terms = (term for name, term in components.items() if not (name[:1] == "_" and name[1:] in components))
        reward = reward + (weights[UNATTRIBUTED] - 1) * (reward - sum(terms))
    for name, weight in weights.items():
        if name in components:
            weighted[name] = weight * components[name]
            reward = reward + (weight - 1) * components[name]
    return reward, weighted


class Weighing:
    """What the wrappers of single, vector and PettingZoo envs share."""

    def __init__(self, env: Any, keys: RewardKeys) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.component_keys = keys["components"]
        self._weights = self._default_weights = keys["weights"]

    def set_reward_weights(self, weights: Mapping[str, Any]) -> None:
        """Lay these weights over the experiment's, in place of any that were set before."""
        self._weights = {**self._default_weights, **weights}


class WeightedEnv(Weighing, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives the weighted reward, with its weighted components in `info["reward_components"]`."""

    def step(self, action: Any) -> Any:
        """Step the env."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        components = components_in(info, self.component_keys)
        if self._weights:
            numbers = {str(name): plain_number(term, COMPONENTS_KEY, name) for name, term in components.items()}
            reward, components = weigh(plain_number(reward, "reward"), numbers, self._weights)
        return observation, reward, terminated, truncated, {**info, COMPONENTS_KEY: components}


class WeightedVectorEnv(Weighing, VectorWrapper):
    """Does for a vector env, in numpy or in tensors, what `WeightedEnv` does for a single one."""

    def __getattr__(self, name: str) -> Any:
        """Pass on what the env has beyond Gymnasium's API, such as `set_phase` and `detach_state`."""
        return getattr(object.__getattribute__(self, "env"), name)

    def step(self, actions: Any) -> Any:
        """Step the envs."""
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        components = components_in(info, self.component_keys)
        if self._weights:
            if _has_gradient(rewards) and components and not any(map(_has_gradient, components.values())):
                raise InputError("the env detaches its reward components, so no weight would change the gradient")
            rewards, components = weigh(rewards, components, self._weights)
        return observations, rewards, terminated, truncated, {**info, COMPONENTS_KEY: components}


def _has_gradient(values: object) -> bool:
    return getattr(values, "requires_grad", False)


def weighted(env: Env, keys: RewardKeys | None) -> Env:
    """Return a single env inside `WeightedEnv`, or as it is if the experiment neither maps nor weighs components."""
    return WeightedEnv(env, keys) if keys else env


def weighted_vector(envs: VectorEnv[Any, Any, Any], keys: RewardKeys | None) -> VectorEnv[Any, Any, Any]:
    """Return a vector env inside `WeightedVectorEnv`, or as it is for None."""
    return WeightedVectorEnv(envs, keys) if keys else envs


def set_reward_weights(env: Any, weights: Mapping[str, Any]) -> None:
    """Give a phase's or a task's weights to a weighted env, single or vector, or to each copy in a vector of them."""
    while isinstance(env, VectorWrapper | gymnasium.Wrapper) and not isinstance(env, Weighing):
        env = env.env
    if isinstance(env, Weighing):
        env.set_reward_weights(weights)
    else:
        env.call("set_reward_weights", weights)
